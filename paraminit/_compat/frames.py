"""All code that inspects the call stack, for the places where a library offers no hook.

Below, "the asker" is the paraminit function that calls a function of this file. Many functions look
a fixed number of frames above the asker. They silently stop matching if a call is added on the way,
or if a library renames its function. tests/compat/test_frames*.py check each one.

"Plumbing" means the frames of torch, paraminit, `copy` and `contextlib`, which only pass a user's
call on.
"""

import copy
import dis
import functools
import itertools
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from types import FrameType as Frame
from typing import Any, NamedTuple

import torch

_PLUMBING = frozenset({"torch", "paraminit", "copy", "contextlib"})
# These packages make tensors from parameters, such as an optimizer's moments, but never shards.
_DO_NOT_SHARD = ("torch.distributed.checkpoint.", "torch.distributed.optim.")
# These functions ask for a storage's address and size only to find ties, or to add up the size of a
# file.
_ADDRESS_READERS = {
    "safetensors.torch": ("storage_ptr", "storage_size"),
    "huggingface_hub.serialization._torch": ("storage_ptr", "get_torch_storage_size"),
    "transformers.modeling_utils": ("_end_ptr", "_find_disjoint", "_find_identical"),
    "accelerate.utils.modeling": ("id_tensor_storage",),
}
_NEW_PARAMETER = torch.nn.Parameter.__new__.__code__


class Site(NamedTuple):
    """A line in a source file, for messages."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def _stack() -> Iterator[Frame]:
    """Yield this thread's frames, from the caller of this generator outwards."""
    frame: Frame | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: Frame) -> str:
    """Return the name of the frame's module, or "None" for `exec` code that has no module."""
    return str(frame.f_globals.get("__name__"))


def _is_inside(module: str, function: str) -> bool:
    """Return whether `function` of `module` is anywhere on this thread's stack."""
    return any(f.f_code.co_name == function and _module_of(f) == module for f in _stack())


def current() -> Frame:
    """Return the asker's own frame, to pass to a signal handler whose call was postponed."""
    return sys._getframe(1)


def is_in_our_code(frame: Frame | None) -> bool:
    """Return whether `frame` runs paraminit, directly or through torch or the standard library.

    The first frame outside torch and the standard library decides. base/interrupts.py postpones a
    signal that arrives in paraminit's code, but not one that arrives in the user's code.
    """
    while frame is not None:
        package = _module_of(frame).partition(".")[0]
        if package != "torch" and package not in sys.stdlib_module_names:
            return package == "paraminit"
        frame = frame.f_back
    return False


def is_running(frame: Frame) -> bool:
    """Return whether `frame` is still on this thread's stack.

    That shows whether a constructor from `constructor_of` has returned yet.
    """
    return frame in _stack()


def constructor_of(instance: object) -> Frame | None:
    """Return the outermost `__init__` frame whose first argument is `instance`, or None.

    A module whose constructor paraminit has not wrapped is complete when that frame has returned.
    """
    for frame in reversed([frame for frame in _stack() if frame.f_code.co_name == "__init__"]):
        if frame.f_code.co_argcount and frame.f_locals.get(frame.f_code.co_varnames[0]) is instance:
            return frame
    return None


def arguments_of_new_parameter(depth: int) -> tuple[type, Any] | None:
    """Return `cls` and `data` if `Parameter.__new__` is `depth` frames above the asker, or None.

    `Parameter.__new__` only calls `detach` on a tensor subclass. So its frame is the only way for a
    placeholder to learn which class of parameter is being made from it.
    """
    frame = sys._getframe(depth + 1)
    if frame.f_code is not _NEW_PARAMETER:
        return None
    return frame.f_locals["cls"], frame.f_locals["data"]


def user_site() -> Site:
    """Return the innermost line outside the plumbing and outside initializers such as `normal_`.

    Messages use it to name the line that did something to a tensor. That line may be in a library.
    """
    frame = sys._getframe(1)
    while (caller := frame.f_back) is not None and (
        is_plumbing_module(frame.f_globals.get("__name__")) or _is_initialiser(frame)
    ):
        frame = caller
    return Site(frame.f_code.co_filename, frame.f_lineno)


def script_site() -> Site:
    """Return the innermost line of the user's own script, for messages.

    Unlike `user_site`, this skips all installed libraries. See `script_depth`.
    """
    frame = sys._getframe(script_depth() - 1)
    return Site(frame.f_code.co_filename, frame.f_lineno)


def script_depth() -> int:
    """Return the `stacklevel` at which the asker's warning points at the user's own script.

    That is the first frame outside the plumbing, the standard library and site-packages. If the
    script is installed too, it is the first frame outside the plumbing.
    """
    installed = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")
    frames = enumerate(list(_stack())[1:], 1)
    outside = [(depth, frame) for depth, frame in frames if not _is_plumbing(frame)]
    in_script = (
        depth for depth, frame in outside if not frame.f_code.co_filename.startswith(installed)
    )
    return next(in_script, outside[0][0] if outside else 1)


def called_by_torch_distributed() -> bool:
    """Return whether the running operator is one of the steps by which torch shards a tensor.

    This looks for a frame of `torch.distributed` before the first frame outside the plumbing. The
    tape treats such an operator as making a shard, whereas the same operator in a user's code makes
    an ordinary tensor.
    """
    frame: Frame | None = sys._getframe(1)
    while frame is not None and is_plumbing_module(module := frame.f_globals.get("__name__", "")):
        if module.startswith("torch.distributed.") and not module.startswith(_DO_NOT_SHARD):
            return True
        frame = frame.f_back
    return False


def _is_plumbing(frame: Frame) -> bool:
    """Return whether `frame` runs code of the plumbing, which searches of the stack skip."""
    return is_plumbing_module(frame.f_globals.get("__name__"))


@functools.cache
def is_plumbing_module(name: object) -> bool:
    """Return whether the module `name` belongs to torch, paraminit, `copy` or `contextlib`."""
    return str(name).partition(".")[0] in _PLUMBING


def _is_initialiser(frame: Frame) -> bool:
    """Return whether the frame's function has a name like `normal_`.

    Such a function usually wraps an initializer, so the line that calls it tells the user more.
    """
    name = frame.f_code.co_name
    return name[-1] == "_" and name[-2:] != "__"


def own_part_of_distributed_tensor() -> torch.Tensor | None:
    """Return this rank's own copy of its part inside `distribute_tensor`, or else None.

    This reads the arguments of `mesh_scatter` or `mesh_broadcast` from their frame. The tape
    records a local copy of that part in place of the collective.
    """
    names = _arguments_of_mesh_collective()
    if "scatter_list" in names:
        return names["scatter_list"][names["mesh"].get_local_rank(names["mesh_dim"])]
    return names.get("tensor")


def group_that_first_rank_sends_to() -> Any:
    """Return the process group of the running `mesh_scatter` or `mesh_broadcast`.

    Return None if the source is not the group's first rank. The collective is skipped for a lazy
    tensor, so the tape has to know which ranks would have received the first rank's values. Call
    this only inside one of those two functions.
    """
    names = _arguments_of_mesh_collective()
    return names["mesh"].get_group(names["mesh_dim"]) if names["group_src"] == 0 else None


def _arguments_of_mesh_collective() -> Mapping[str, Any]:
    """Return the locals of the running `mesh_broadcast` or `mesh_scatter`, or an empty dict.

    The search ends at the first frame outside the plumbing.
    """
    for frame in itertools.takewhile(_is_plumbing, _stack()):
        if _module_of(frame) == "torch.distributed.tensor._collective_utils":
            if frame.f_code.co_name in ("mesh_broadcast", "mesh_scatter"):
                return frame.f_locals
    return {}


def is_making_dtensor_of_parts() -> bool:
    """Return whether `DTensor.from_local` called the asker, with a placement other than Replicate.

    This looks for DTensor's module directly above the asker, and reads its `placements`. The tape
    then knows that the local tensor is only this rank's part of a larger tensor.
    """
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") != "torch.distributed.tensor._api":
        return False
    return any(not p.is_replicate() for p in frame.f_locals.get("placements", ()))


def compiled_call() -> tuple[Any, list[Any]] | None:
    """Return the pending call if dynamo's `compile_wrapper` called the asker, or else None.

    The result is `(function, args, kwargs)`, and the list of cleanups that the wrapper runs when
    the function has returned or raised. The tape pauses recording for a compiled call, and needs
    that list in order to resume.
    """
    frame = sys._getframe(2)
    if frame.f_code.co_name != "compile_wrapper":
        return None
    names = frame.f_locals
    return (names["fn"], names["args"], names["kwargs"]), names["cleanups"]


def is_zero3_export() -> bool:
    """Return whether ZeRO-3 called the asker for the keys that `save_16bit_model` writes.

    This looks for the engine's `get_layer_state_dict` above any `named_parameters` frames. ZeRO-3
    builds that state dict without calling `state_dict`, so a layer in low-precision storage has to
    offer its decoded weights from `named_parameters`, to this caller only.
    """
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "named_parameters":  # wrappers of the method
        frame = frame.f_back
    is_of_engine = frame.f_globals.get("__name__") == "deepspeed.runtime.engine"
    is_walk = is_of_engine and frame.f_code.co_name == "get_layer_state_dict"
    # `save_checkpoint` has an inner function of the same name, without this option.
    return is_walk and "exclude_frozen_parameters" in frame.f_code.co_freevars


class StateDictLoad(NamedTuple):
    """A running call of torch's `set_model_state_dict`, as one module of the model sees it."""

    is_full: bool
    """Whether the state dict has whole tensors, which torch shards as the parameters are."""
    is_received: bool
    """Whether this rank gets the state dict from rank 0, and so cannot look at it."""
    has_key: Callable[[str], bool]
    """Whether the state dict has the module's parameter of this name."""


def state_dict_load() -> StateDictLoad | None:
    """Return the call of torch's `set_model_state_dict` that called the asker, or None.

    That function takes the names of a module's parameters for its state dict's keys. So a layer in
    low-precision storage has to offer its stock weights from `named_parameters`.
    """
    walk = sys._getframe(2)
    while walk.f_back and walk.f_code.co_name == "named_parameters":  # wrappers of the method
        walk = walk.f_back
    load: Frame | None = walk
    while load and _module_of(load) == "torch.distributed.checkpoint.state_dict":
        if load.f_code.co_name == "_load_model_state_dict":
            break
        load = load.f_back
    else:
        return None
    model, state, options = (load.f_locals[name] for name in ("model", "state_dict", "info"))
    keys_of, prefix = load.f_globals["_get_fqns"], walk.f_locals["curr_fqn"]
    return StateDictLoad(
        is_full=options.full_state_dict or options.broadcast_from_rank0,
        is_received=options.broadcast_from_rank0 and torch.distributed.get_rank() != 0,
        has_key=lambda name: any(key in state for key in keys_of(model, prefix + name)),
    )


def is_marking_for_ddp() -> bool:
    """Return whether a script is telling DDP which tensors to ignore.

    This looks for `_set_params_and_buffers_to_ignore_for_model` anywhere on the stack. That
    function only sets attributes, so it must not be mistaken for DDP wrapping a lazy model.
    """
    return _is_inside(
        "torch.nn.parallel.distributed", "_set_params_and_buffers_to_ignore_for_model"
    )


def is_hashing_for_datasets() -> bool:
    """Return whether `datasets` is pickling a function only to name its cache file.

    This looks for `hash` of `datasets.fingerprint` anywhere on the stack. The function may refer to
    a lazy model, but that pickle is never loaded, so it does not count as saving the model.
    """
    return _is_inside("datasets.fingerprint", "hash")


def is_deepspeed_starting() -> bool:
    """Return whether `deepspeed.initialize` is anywhere on the stack.

    All ranks call that function together, so the asker may use collectives.
    """
    return _is_inside("deepspeed", "initialize")


def is_trl_loading() -> bool:
    """Return whether one of TRL's trainers is loading a model that it was given by name.

    This looks for `create_model_from_path` anywhere on the stack. There `device_map="auto"` is
    TRL's default, and under FSDP the model is sharded afterwards, so it can still be lazy.
    """
    return _is_inside("trl.trainer.utils", "create_model_from_path")


def is_initializing_a_matrix() -> bool:
    """Return whether an initializer of `torch.nn.init` that needs a matrix is on the stack.

    These initializers raise on the empty vector that `zero.Init` leaves. They check the shape in
    Python, so the ZeRO-3 emulation cannot see that failure in any torch call.
    """
    names = "xavier_uniform_", "xavier_normal_", "orthogonal_", "eye_", "dirac_", "sparse_"
    return any(
        frame.f_code.co_name in names and frame.f_globals is vars(torch.nn.init)
        for frame in _stack()
    )


def count_being_unpacked() -> int | None:
    """Return the number of names in `a, b = x` if that statement called the asker, or else None.

    The asker is an `__iter__`, and this reads the bytecode instruction that its caller is running.
    The count shows whether a ZeRO-3 script expects a parameter's empty or whole shape.
    """
    frame = sys._getframe(2)
    operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return count if operation == dis.opmap["UNPACK_SEQUENCE"] else None


def imports_under_way() -> int:
    """Return the number of `<module>` frames on the stack, the script's included.

    If the number has grown during a loading call, the running code is part of an import.
    """
    return sum(frame.f_code.co_name == "<module>" for frame in _stack())


def is_shallow_copy() -> bool:
    """Return whether `copy.copy` called the asker directly.

    `copy.copy`, `deepcopy` and pickle all call `__reduce_ex__`, and no argument tells them apart.
    """
    return sys._getframe(2).f_code is copy.copy.__code__


def chunks_that_fsdp_reads() -> list[Any] | None:
    """Return the result of `torch.chunk` if FSDP2 is sharding a parameter, or else None.

    This looks for `_chunk_with_empty` directly above the asker, and takes the rank from the frame
    of that function's caller. FSDP2 reads only this rank's chunk and the shape of the first chunk,
    so the others are left as None. Making a placeholder for each of a thousand ranks would take
    most of the start-up.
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
    """Return a shared meta tensor, for a chunk of which FSDP2 reads only the shape."""
    with torch._C._DisableTorchDispatch():
        return torch.empty(shape, device="meta")


def is_fsdp2_cutting() -> bool:
    """Return whether FSDP2 called the asker to cut out a shard, unseen by autograd or any mode.

    This looks for `_init_sharded_param` or `chunks_that_fsdp_reads` directly above the asker. The
    placeholder can then record the cut at once, which is faster than going through the dispatcher.
    """
    caller = sys._getframe(2)
    if caller.f_code.co_name not in ("_init_sharded_param", "chunks_that_fsdp_reads"):
        return False
    is_watched = torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack()
    return not is_watched and is_plumbing_module(caller.f_globals.get("__name__"))


def is_fsdp1_claim(attribute: str) -> bool:
    """Return whether FSDP1 called the asker, a `__setattr__`, to mark a module that it flattens.

    FSDP2 sets the same attribute, so only the calling module tells the two apart. A layer in
    low-precision storage uses this to refuse FSDP1.
    """
    if attribute != "_is_fsdp_managed_module":
        return False
    return calling_module(2) == "torch.distributed.fsdp._dynamo_utils"


def is_called_by_address_reader() -> bool:
    """Return whether the asker's direct caller is one of `_ADDRESS_READERS`.

    Those functions never read the memory at an address, so a placeholder can give them a made-up
    address and stay lazy.
    """
    frame = sys._getframe(2)
    return frame.f_code.co_name in _ADDRESS_READERS.get(_module_of(frame), ())


def is_called_by_trainer_save() -> bool:
    """Return whether the first frame outside the plumbing is `Trainer`'s own `_save_checkpoint`.

    There the trainer's state is the checkpoint's last file, so it is safe to wait for the other
    ranks. A subclass may write that file earlier.
    """
    frame = sys._getframe(1)
    while frame.f_back and _is_plumbing(frame):
        frame = frame.f_back
    return (_module_of(frame), frame.f_code.co_name) == ("transformers.trainer", "_save_checkpoint")


def depth_of_caller() -> int:
    """Return the `stacklevel` at which the asker's warning points at the caller of paraminit.

    That is the first frame outside paraminit and `contextlib`.
    """
    frame, depth = sys._getframe(1), 1
    while frame.f_back and _module_of(frame).startswith(("paraminit.", "contextlib")):
        frame, depth = frame.f_back, depth + 1
    return depth


def calling_module(depth: int) -> str | None:
    """Return the name of the module whose frame is `depth` frames above the asker.

    Askers use it to answer a library differently from a user's script.
    """
    return sys._getframe(depth + 1).f_globals.get("__name__")
