"""Show DeepSpeed's own MoE layer with all experts, numbered as its checkpoints number them.

Each rank numbers its experts from 0. The unmodified layer is the one with `ep_size=1`: the experts
of the first rank of the expert group, then those of the second, and so on.
"""

from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor, nn

from paraminit._compat import torch_module
from paraminit.engines.deepspeed.split import SplitTensor, shard_shape
from paraminit.engines.interface import Cut, Table
from paraminit.modules.copying import copy_tree
from paraminit.modules.holdings import walk
from paraminit.weights.affine import Regions


def with_all_experts(experts: nn.ModuleList, group: dist.ProcessGroup) -> Iterator[Table]:
    """Yield the tables that show every rank's experts in `experts`, with handles for tensors."""
    children = {}
    for number in range(len(experts) * group.size()):
        rank, local_number = divmod(number, len(experts))
        is_own = rank == group.rank()
        expert = experts[local_number] if is_own else copy_tree(experts[local_number])
        children[str(number)] = expert
        yield from _with_handles(expert, group, is_own)
    yield Table(experts, torch_module.CHILD_TABLE, children)


def _with_handles(expert: nn.Module, group: dist.ProcessGroup, is_own: bool) -> Iterator[Table]:
    """Yield tables of handles for one expert. Another rank's expert has no live tensors here."""
    handles: dict[int, Tensor] = {}

    def handle_of(tensor: Tensor) -> Tensor:
        if id(tensor) not in handles:
            shape = shard_shape(tensor)
            cuts = [Cut(tensor, Regions.everything(shape))] if is_own else []
            handles[id(tensor)] = SplitTensor(shape, cuts, group, tensor).handle()
        return handles[id(tensor)]

    for _, module in walk(expert):
        tables = torch_module.parameter_items(module), torch_module.buffers_of(module).items()
        for name, items in zip(torch_module.TENSOR_TABLES, tables, strict=True):
            yield Table(module, name, {k: None if t is None else handle_of(t) for k, t in items})
