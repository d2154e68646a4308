"""Run a twin of a model on fake tensors, which have shapes and no memory.

`fake_run` enters torch's `FakeTensorMode`, and copies the model and its inputs there. On top of
that mode, `SmallValues` computes small tensors such as positions for real, so that model code can
branch on them.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from paraminit._compat.torch_ops import (
    GROUPED_MM,
    TorchDispatchMode,
    tensors_in_tree,
    tree_map_only,
    written_arguments,
)
from paraminit._compat.torch_tensor import is_plain, storages
from paraminit._compat.torch_trace import (
    NEEDS_VALUES,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from paraminit.managed.laziness import is_lazy
from paraminit.managed.targets import is_placed
from paraminit.ranks import devices
from paraminit.simulate.structure import copy_structure
from paraminit.simulate.twin import make_twin

T = TypeVar("T")
# The most elements that a tensor with real values may have.
_SMALL = 2**21


class NeedsValuesError(ValueError):
    """The forward pass depends on values that fake tensors do not have."""


@dataclass
class FakeRun:
    """A twin of a model and its inputs, to be used inside `fake_run` only."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device

    def forward(self) -> Any:
        try:
            return self.model(*self.args, **self.kwargs)
        except NEEDS_VALUES as error:
            raise NeedsValuesError(
                f"{type(self.model).__name__}.forward depends on the values of its tensors "
                f"({error.func}), so its memory cannot be measured on fake ones. Choose the blocks "
                "with a target, and leave out budget= and example_inputs=."
            ) from error
        finally:
            # Under the caller's autocast, the casts of fake weights would stay cached.
            torch.clear_autocast_cache()

    def backward(self, output: Any) -> None:
        """Backpropagate from the scalars in `output`, such as a loss, or else from all tensors."""
        results = [tensor for tensor in tensors_in_tree(output) if tensor.requires_grad]
        roots = [tensor for tensor in results if tensor.ndim == 0] or results
        leaves = [*self.model.parameters(), *tensors_in_tree((self.args, self.kwargs))]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        if roots and leaves:
            gradients = [torch.ones_like(root) for root in roots]
            with _without_autocast(self.device):
                torch.autograd.backward(roots, gradients, inputs=leaves)


@contextmanager
def fake_run(
    model: nn.Module,
    example_inputs: Any,
    *,
    read_inputs: bool = False,
    device: torch.device | None = None,
) -> Iterator[FakeRun]:
    """Enter fake mode, with a twin of `model` in training mode and with whole parameters.

    The model is neither changed nor read, and torch's generator is left where it was. Only the
    inputs' shapes count, unless `read_inputs` asks for the values of the integer ones.
    """
    args, kwargs = _arguments(example_inputs)
    moves_all = device is not None
    device = device or _training_device(model, tensors_in_tree((args, kwargs)))

    def blank(like: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        # Meta and offloaded parameters are on the device by the time that they are used.
        moves = moves_all or like.is_meta or isinstance(like, nn.Parameter)
        return torch.empty(shape, dtype=dtype, device=device if moves else like.device)

    def fake_input(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if read_inputs and not value.is_floating_point() and _can_be_real(value):
            with unset_fake_temporarily():
                return small_values.adopt(value.to(device, copy=True))
        fake = torch.empty(value.shape, dtype=value.dtype, device=device)
        return fake.requires_grad_(value.requires_grad)

    small_values = SmallValues()
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        torch.default_generator.manual_seed(0)
        twin = make_twin(model, blank)
        if not twin.training:
            twin.train()
        args, kwargs = copy_structure((args, kwargs), fake_input, {})
        with small_values:
            yield FakeRun(twin, args, kwargs, device)


def _training_device(model: nn.Module, inputs: list[Tensor]) -> torch.device:
    """Return the accelerator of the model or the batch, if either is on one.

    A lazy model that is not yet bound to a device gets the job's device.
    """
    tensor_devices = [tensor.device for tensor in (*model.parameters(), *model.buffers(), *inputs)]
    if device := next(
        (candidate for candidate in tensor_devices if candidate.type not in ("cpu", "meta")), None
    ):
        return device
    if devices.accelerator() and is_lazy(model) and not is_placed(model):
        return devices.job_device()
    return tensor_devices[-1] if tensor_devices else devices.CPU


def measure_on_fakes(
    model: nn.Module,
    example_inputs: Any,
    measure: Callable[[FakeRun], T],
    device: torch.device | None = None,
) -> T:
    """Return `measure(run)` for a fake run of `model`.

    The inputs' values differ between ranks, so the first try uses only their shapes. If the model
    needs values, `measure` is called again on a new run that reads them.
    """
    with suppress(NeedsValuesError), fake_run(model, example_inputs, device=device) as run:
        return measure(run)
    with fake_run(model, example_inputs, read_inputs=True, device=device) as run:
        return measure(run)


class SmallValues(TorchDispatchMode):
    """Inside fake mode, computes real values for small tensors that depend on no fake tensor.

    Models branch on positions and on random scalars. If those are fake, a model fails, or takes a
    path that training never takes, such as building a mask for attention that needs none. `known`
    has the storages whose values are real and up to date.
    """

    def __init__(self) -> None:
        super().__init__()
        self.known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def adopt(self, output: Any) -> Any:
        """Mark the values of the real tensors in `output` as known, and return `output`."""
        self.known.update(storages(tensors_in_tree(output)))
        return output

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Most calls on fake tensors only ask for the device.
        if op is torch.ops.prim.device.default:
            return op(*args)
        tensors = tensors_in_tree((args, kwargs))
        real = [tensor for tensor in tensors if not isinstance(tensor, FakeTensor)]
        if tensors and not real:
            if op is GROUPED_MM and args[0].dtype in (torch.float32, torch.float16):
                # The fake kernel takes only bfloat16, though the real kernel takes these dtypes
                # too.
                return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0])
            return op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            return self.adopt(args[0])
        if len(real) == len(tensors) and all(map(is_plain, real)):
            known = all(storage in self.known for storage in storages(real))
            if getattr(op, "is_view", False) or (known and self._is_small(op, args, kwargs)):
                with unset_fake_temporarily():
                    output = op(*args, **kwargs)
                return self.adopt(output) if known else output
        for storage in storages(written_arguments(op, args, kwargs)):
            self.known.discard(storage)
        return _on_stand_ins(op, args, kwargs)

    def _is_small(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Return whether `op` is cheap and safe to run for real, judging by its fake outputs."""
        try:
            outputs = tensors_in_tree(_on_stand_ins(op, args, kwargs))
        except NEEDS_VALUES:
            return True
        draws = torch.Tag.nondeterministic_seeded in op.tags
        # `fake_run` restores only the CPU's default generator, so no other may advance.
        if draws and (kwargs.get("generator") or any(t.device.type != "cpu" for t in outputs)):
            return False
        return all(map(_can_be_real, outputs))


def _on_stand_ins(op: Any, args: Any, kwargs: Any) -> Any:
    """Call `op` with fake tensors in place of the real ones.

    If `op` returns an argument that it wrote in place, the real tensor is returned.
    """
    originals: dict[int, Tensor] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        shape, stride = tensor.shape, tensor.stride()
        fake = torch.empty_strided(shape, stride, dtype=tensor.dtype, device=tensor.device)
        originals[id(fake)] = tensor
        return fake

    args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
    return tree_map_only(Tensor, lambda out: originals.get(id(out), out), op(*args, **kwargs))


def _can_be_real(tensor: Tensor) -> bool:
    """Return whether the tensor is small, and on a device that this machine has."""
    exists = tensor.device.type == "cpu" or (
        not tensor.is_meta and torch.accelerator.is_available()
    )
    return exists and tensor.numel() <= _SMALL


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    has_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else nullcontext()


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn a dict, a sequence or a single input into `(args, kwargs)`."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (example_inputs,), {}
