"""Write the files of `safetensors.torch.save_file` and `torch.save` while tensors stay lazy.

One process writes each file from start to end, with only a few chunks in memory at a time.
"""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from paraminit import tape
from paraminit._compat.torch_archive import Skeleton
from paraminit.base.boxes import parts_of, shape_of, whole
from paraminit.disk.writing import Access, NewFile
from paraminit.saving import streaming
from paraminit.saving.files import TensorFile
from paraminit.weights.checkpoint import is_dense
from paraminit.weights.safetensors import DTYPES

# safetensors sorts tensors by dtype in this order, and then by name.
_ORDER = ("U64", "I64", "F64", "C64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16")


def can_write_safetensors(tensors: object, metadata: Mapping[str, str] | None) -> bool:
    """Return whether `write_safetensors` supports these arguments.

    All other arguments are left to the library, which has its own errors for them.
    """
    if not isinstance(tensors, dict) or (metadata or {}).get("format") != "pt":
        return False
    return all(_is_plain(tensor) and tensor.is_contiguous() for tensor in tensors.values())


def write_safetensors(
    tensors: Mapping[str, torch.Tensor], path: Path, metadata: Mapping[str, str]
) -> None:
    places = {DTYPES[name]: place for place, name in enumerate(_ORDER)}
    keys = sorted(tensors, key=lambda key: (places.get(tensors[key].dtype, len(places)), key))
    forms = {key: (tuple(tensors[key].shape), tensors[key].dtype) for key in keys}
    file = TensorFile(path.name, path.stem, forms, metadata)
    with _output_to(path) as output:
        output.append(file.header)
        for key in file.starts:
            for chunk in _chunks(output, tensors[key]):
                output.append(chunk)


def write_archive(save: Callable[..., None], value: Any, path: Path) -> bool:
    """Write `value` as `save` would, which is the stock `torch.save`.

    Return False, with nothing written, if only torch can write `value`.
    """
    skeleton = Skeleton(save, value, tape.is_pending)
    lazy = list(filter(tape.is_pending, skeleton.tensors))
    has_views = len({tape.storage_of(tensor)[0] for tensor in lazy}) < len(lazy)
    if has_views or not (lazy and skeleton.is_understood and all(map(_is_bare, lazy))):
        return False
    with _output_to(path.resolve()) as output:  # `torch.save` writes through a link
        skeleton.fill(output.append, functools.partial(_storage_chunks, output))
    return True


def _is_plain(tensor: object) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in DTYPES.values():
        return False
    return tape.is_pending(tensor) or (is_dense(tensor) and not tensor.is_meta)


def _is_bare(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is pickled like a new CPU tensor of its shape and dtype."""
    has_more = isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
    return tensor.is_cpu and tensor.is_contiguous() and not (has_more or tape.attributes(tensor))


def _storage_chunks(output: streaming.Output, tensor: torch.Tensor) -> Iterator[memoryview]:
    if not tape.is_pending(tensor):
        tensor = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return _chunks(output, tensor)


def _chunks(output: streaming.Output, tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yield the tensor's bytes. Append each chunk to `output` before asking for the next."""
    dtype, recording = tensor.dtype, tape.source_of(tensor) if tape.is_pending(tensor) else None
    for box, _ in parts_of(whole(tensor.shape), streaming.CHUNK_BYTES // dtype.itemsize):
        shape = torch.Size(shape_of(box))
        chunk = output.next_chunk(streaming.CHUNK_BYTES)[: shape.numel() * dtype.itemsize]
        if recording is None:
            chunk.view(dtype).view(shape).copy_(tensor.detach()[box])
        else:
            recording.read(box, chunk.view(dtype).view(shape))
        yield chunk.numpy().data


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[streaming.Output]:
    """Open `path` for writing, and remove the new file if the `with` block fails.

    An existing file is replaced only when the new file is complete, since lazy tensors may read
    from it.
    """
    access = None if path.is_symlink() else Access.of(path)
    try:
        file = NewFile(path, access)
    except FileExistsError:  # the name is random, since several processes may save at once
        file = NewFile(path.with_name(f".{path.name}.{secrets.token_hex(4)}"), access)
    written_path = file.path
    try:
        with contextlib.closing(streaming.Output(file)) as output:
            yield output
            # The libraries do not wait for the disk. That is needed only before a file is replaced.
            output.finish(flush=written_path != path)
        if written_path != path:
            written_path.replace(path)
    except BaseException:
        written_path.unlink(missing_ok=True)
        raise
