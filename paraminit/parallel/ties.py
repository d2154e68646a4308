"""Find the gradients that several pipeline stages hold of one tied weight.

A pipeline keeps the copies of a tied weight equal by giving each the sum of their gradients.
Without a pipeline that sum would exist once, so the gradient norm must count it once. Copies whose
gradients differ are trained as separate weights, and each counts.
"""

import math
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import nn

from paraminit._compat import hf
from paraminit.ranks import launcher
from paraminit.ranks.peers import Peers

# Stages may shard a weight differently, and then add up its norm in another order.
_ROUNDING = 1e-5


def repeated_by_stages(
    stages: Sequence[nn.Module],
    groups: Sequence[dist.ProcessGroup],
    norm_of: Callable[[nn.Parameter], float],
) -> set[nn.Parameter]:
    """Return the parameters of this rank's `stages` whose gradient an earlier stage has too.

    All ranks of `groups` must call it.
    """
    local_ties = {
        parameter: (sources[name], norm_of(parameter))
        for stage in stages
        if (sources := hf.sources_of_ties(stage))
        for name, parameter in stage.named_parameters()
        if name in sources and parameter.requires_grad
    }
    by_rank = Peers(groups).gather(list(local_ties.values())) if groups else {}
    seen = [tie for rank, ties in by_rank.items() if rank < launcher.rank() for tie in ties]
    repeated = set()
    for parameter, (source, norm) in local_ties.items():
        if any(name == source and math.isclose(n, norm, rel_tol=_ROUNDING) for name, n in seen):
            repeated.add(parameter)
        seen.append((source, norm))
    return repeated
