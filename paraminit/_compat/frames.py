"""Who is calling: every use of stack frames. tests/compat/test_frames.py checks each one."""

import copy
import dis
import functools
import itertools
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import FrameType as Frame
from typing import Any, NamedTuple

import torch

_PLUMBING = frozenset({"torch", "paraminit", "copy", "contextlib"})
# These make tensors from parameters, such as an optimizer's moments, but never shards of them.
_DO_NOT_SHARD = ("torch.distributed.checkpoint.", "torch.distributed.optim.")
# These ask for a storage's address and size only to find ties, or to add up the size of a file.
_ADDRESS_READERS = {
    "safetensors.torch": ("storage_ptr", "storage_size"),
    "huggingface_hub.serialization._torch": ("storage_ptr", "get_torch_storage_size"),
    "transformers.modeling_utils": ("_end_ptr", "_find_disjoint", "_find_identical"),
    "accelerate.utils.modeling": ("id_tensor_storage",),
}
_NEW_PARAMETER = torch.nn.Parameter.__new__.__code__


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _stack() -> Iterator[Frame]:
    frame: Frame | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: Frame) -> str:
    """Code that `exec` runs may belong to no module."""
    return str(frame.f_globals.get("__name__"))


def _is_inside(module: str, function: str) -> bool:
    """Whether that function is anywhere on this thread's stack."""
    return any(f.f_code.co_name == function and _module_of(f) == module for f in _stack())


def current() -> Frame:
    return sys._getframe(1)


def is_in_our_code(frame: Frame | None) -> bool:
    """Whether paraminit is running there, itself or through torch or the standard library."""
    while frame is not None:
        package = _module_of(frame).partition(".")[0]
        if package != "torch" and package not in sys.stdlib_module_names:
            return package == "paraminit"
        frame = frame.f_back
    return False


def is_running(frame: Frame) -> bool:
    return frame in _stack()


def constructor_of(instance: object) -> Frame | None:
    """The outermost `__init__` that is running on `instance`."""
    for frame in reversed([frame for frame in _stack() if frame.f_code.co_name == "__init__"]):
        if frame.f_code.co_argcount and frame.f_locals.get(frame.f_code.co_varnames[0]) is instance:
            return frame
    return None


def arguments_of_new_parameter(depth: int) -> tuple[type, Any] | None:
    """The class and data of `Parameter.__new__`, if it is `depth` calls above the one who asks."""
    frame = sys._getframe(depth + 1)
    if frame.f_code is not _NEW_PARAMETER:
        return None
    return frame.f_locals["cls"], frame.f_locals["data"]


def user_site() -> Site:
    frame = sys._getframe(1)
    while (caller := frame.f_back) is not None and (
        is_plumbing_module(frame.f_globals.get("__name__")) or _is_initialiser(frame)
    ):
        frame = caller
    return Site(frame.f_code.co_filename, frame.f_lineno)


def script_site() -> Site:
    """The line of the user's own script that is running, however deep in libraries we are."""
    frame = sys._getframe(script_depth() - 1)
    return Site(frame.f_code.co_filename, frame.f_lineno)


def script_depth() -> int:
    """The `stacklevel` of that line. If the script is installed too, the first outside torch."""
    installed = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")
    frames = enumerate(list(_stack())[1:], 1)
    outside = [(depth, frame) for depth, frame in frames if not _is_plumbing(frame)]
    own = (depth for depth, frame in outside if not frame.f_code.co_filename.startswith(installed))
    return next(own, outside[0][0] if outside else 1)


def called_by_torch_distributed() -> bool:
    """Whether the running operator is one of the steps by which torch shards a tensor."""
    frame: Frame | None = sys._getframe(1)
    while frame is not None and is_plumbing_module(module := frame.f_globals.get("__name__", "")):
        if module.startswith("torch.distributed.") and not module.startswith(_DO_NOT_SHARD):
            return True
        frame = frame.f_back
    return False


def _is_plumbing(frame: Frame) -> bool:
    return is_plumbing_module(frame.f_globals.get("__name__"))


@functools.cache
def is_plumbing_module(name: object) -> bool:
    return str(name).partition(".")[0] in _PLUMBING


def _is_initialiser(frame: Frame) -> bool:
    """Whether this is named like `normal_`. The line that calls such a wrapper says more."""
    name = frame.f_code.co_name
    return name[-1] == "_" and name[-2:] != "__"


def own_part_of_distributed_tensor() -> torch.Tensor | None:
    """Inside `distribute_tensor`'s scatter or broadcast: this rank's own copy of its part."""
    names = _arguments_of_mesh_collective()
    if "scatter_list" in names:
        return names["scatter_list"][names["mesh"].get_local_rank(names["mesh_dim"])]
    return names.get("tensor")


def group_that_first_rank_sends_to() -> Any:
    """Inside the same: its process group, or None if another rank is the source."""
    names = _arguments_of_mesh_collective()
    return names["mesh"].get_group(names["mesh_dim"]) if names["group_src"] == 0 else None


def _arguments_of_mesh_collective() -> Mapping[str, Any]:
    for frame in itertools.takewhile(_is_plumbing, _stack()):
        if _module_of(frame) == "torch.distributed.tensor._collective_utils":
            if frame.f_code.co_name in ("mesh_broadcast", "mesh_scatter"):
                return frame.f_locals
    return {}


def is_making_dtensor_of_parts() -> bool:
    """Whether `DTensor.from_local` called the function that asks, with more than replicas."""
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") != "torch.distributed.tensor._api":
        return False
    return any(not each.is_replicate() for each in frame.f_locals.get("placements", ()))


def compiled_call() -> tuple[Any, list[Any]] | None:
    """If a compiled function's wrapper called the one who asks: the function with its arguments,
    and the list of what the wrapper will call when the function has returned or raised."""
    frame = sys._getframe(2)
    if frame.f_code.co_name != "compile_wrapper":
        return None
    names = frame.f_locals
    return (names["fn"], names["args"], names["kwargs"]), names["cleanups"]


def is_zero3_export() -> bool:
    """Whether ZeRO-3 called the method that asks, for the keys that `save_16bit_model` writes."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "named_parameters":  # wrappers of the method
        frame = frame.f_back
    is_of_engine = frame.f_globals.get("__name__") == "deepspeed.runtime.engine"
    is_walk = is_of_engine and frame.f_code.co_name == "get_layer_state_dict"
    # `save_checkpoint` has an inner function of the same name, without this option.
    return is_walk and "exclude_frozen_parameters" in frame.f_code.co_freevars


def is_marking_for_ddp() -> bool:
    """Whether a script is telling DDP which tensors to ignore. That only sets attributes."""
    return _is_inside(
        "torch.nn.parallel.distributed", "_set_params_and_buffers_to_ignore_for_model"
    )


def is_hashing_for_datasets() -> bool:
    """Whether `datasets` is pickling a function only to name its cache file."""
    return _is_inside("datasets.fingerprint", "hash")


def is_deepspeed_starting() -> bool:
    """Whether `deepspeed.initialize` is running, which all ranks call together."""
    return _is_inside("deepspeed", "initialize")


def is_trl_loading() -> bool:
    """Whether one of TRL's trainers is loading a model that it was given by name."""
    return _is_inside("trl.trainer.utils", "create_model_from_path")


def is_initializing_a_matrix() -> bool:
    """Whether one of torch's initializers is running that raise on an empty vector."""
    names = "xavier_uniform_", "xavier_normal_", "orthogonal_", "eye_", "dirac_", "sparse_"
    return any(
        frame.f_code.co_name in names and frame.f_globals is vars(torch.nn.init)
        for frame in _stack()
    )


def count_being_unpacked() -> int | None:
    """If `a, b = x` called the `__iter__` that asks, the number of names on the left."""
    frame = sys._getframe(2)
    operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return count if operation == dis.opmap["UNPACK_SEQUENCE"] else None


def imports_under_way() -> int:
    """How many Python modules this thread is in the middle of running, the script included."""
    return sum(frame.f_code.co_name == "<module>" for frame in _stack())


def is_shallow_copy() -> bool:
    """Whether `copy.copy` called the function that asks."""
    return sys._getframe(2).f_code is copy.copy.__code__


def chunks_that_fsdp_reads() -> list[Any] | None:
    """The result of `torch.chunk` when FSDP2 shards a parameter; None for any other caller.

    FSDP2 reads only this rank's chunk and the shape of the first, so the others are left as None.
    Making a placeholder for each of a thousand ranks would take most of the start-up.
    """
    helper = sys._getframe(2)
    if helper.f_code.co_name != "_chunk_with_empty" or (caller := helper.f_back) is None:
        return None
    names = helper.f_locals
    tensor, count, dim = names["tensor"], names["num_chunks"], names["dim"]
    if caller.f_code.co_name == "_init_sharded_param":
        rank, reads_values = caller.f_locals.get("shard_rank"), True
    elif caller.f_code.co_name == "_init_sharded_post_forward_param_metadata":
        rank, reads_values = getattr(caller.f_locals.get("mesh_info"), "shard_mesh_rank", 0), False
    else:
        return None
    shape = list(tensor.shape)
    size, step = shape[dim], -(-shape[dim] // count)
    if rank is None or not size:
        return None
    chunks: list[Any] = [None] * count
    for index in {0, rank}:
        shape[dim] = rows = min(step, size - index * step)
        if rows > 0 and reads_values and index == rank:
            chunks[index] = tensor.narrow(dim, index * step, rows)
        else:
            chunks[index] = _with_shape(tuple(shape) if rows > 0 else (0,))
    return chunks


@functools.lru_cache(maxsize=256)
def _with_shape(shape: tuple[int, ...]) -> torch.Tensor:
    with torch._C._DisableTorchDispatch():
        return torch.empty(shape, device="meta")


def is_fsdp2_cutting() -> bool:
    """Whether FSDP2 called the method that asks to cut out a shard, and no mode would see it."""
    caller = sys._getframe(2)
    if caller.f_code.co_name not in ("_init_sharded_param", "chunks_that_fsdp_reads"):
        return False
    is_watched = torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack()
    return not is_watched and is_plumbing_module(caller.f_globals.get("__name__"))


def is_fsdp1_claim(attribute: str) -> bool:
    """Whether the calling `__setattr__` was called by FSDP1, marking what it will flatten."""
    if attribute != "_is_fsdp_managed_module":
        return False
    return calling_module(2) == "torch.distributed.fsdp._dynamo_utils"


def is_called_by_address_reader() -> bool:
    """Whether the function that asks was called by one that never follows the address."""
    frame = sys._getframe(2)
    return frame.f_code.co_name in _ADDRESS_READERS.get(_module_of(frame), ())


def is_called_by_checkpoint() -> bool:
    """Whether `Trainer`'s own `_save_checkpoint` called the wrapper that asks."""
    frame = sys._getframe(1)
    while frame.f_back and _is_plumbing(frame):
        frame = frame.f_back
    return (_module_of(frame), frame.f_code.co_name) == ("transformers.trainer", "_save_checkpoint")


def depth_of_caller() -> int:
    """The `stacklevel` of the first frame outside paraminit, seen from the function that asks."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and _module_of(frame).startswith(("paraminit.", "contextlib")):
        frame, depth = frame.f_back, depth + 1
    return depth


def calling_module(depth: int) -> str | None:
    """The name of the module that is `depth` calls above the function that asks."""
    return sys._getframe(depth + 1).f_globals.get("__name__")
