"""Read the dicts, lists and tensors of a `torch.save` archive, whatever else its pickle names.

`weights_only` refuses a whole file for one unknown class, and trainers store several beside their
tensors. Here nothing that a pickle names is imported. Only containers, dtypes and the descriptions
of tensors are rebuilt, and every other object becomes an `Inert`, which runs none of its code.
"""

import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from paraminit.base.views import View
from paraminit.weights.checkpoint import load_error
from paraminit.weights.files import File, FileTensor
from paraminit.weights.pickles import data_offset
from paraminit.weights.pinning import Stream

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}


class Inert:
    """Stands for an instance of the class `name`, or for a result of the function `name`.

    `parts` lists all that the pickle gave the object: its arguments, then its state and its items.
    """

    name = ""
    parts: list[Any]

    def __new__(cls, *arguments: Any, **options: Any) -> "Inert":
        self = super().__new__(cls)
        self.parts = [*arguments, *options.values()]
        return self

    def _keep(self, *values: Any) -> None:
        self.parts += values

    def attributes(self) -> dict[str, Any]:
        """Return the pickled attributes, from a state of one dict or of `__dict__` and slots."""
        state = self.parts[-1] if self.parts else None
        tables = state if isinstance(state, tuple) else (state,)
        return {k: v for table in tables if isinstance(table, dict) for k, v in table.items()}

    __setstate__ = __setitem__ = __call__ = append = extend = add = _keep


class SavedTensor(NamedTuple):
    """A tensor in the archive: a `view` of the storage that begins at byte `start` of `file`."""

    file: File
    start: int
    view: View
    dtype: torch.dtype

    def source(self) -> FileTensor:
        return FileTensor(*self)


def find_inside(value: Any, kind: type) -> Any:
    """Return an instance of `kind` at any depth in a value from `load_inert`, or None."""
    seen, stack = set(), [value]
    while stack:
        if isinstance(value := stack.pop(), kind):
            return value
        if id(value) not in seen and not isinstance(value, SavedTensor):
            seen.add(id(value))
            if isinstance(value, Inert):
                stack += value.parts
            elif isinstance(value, dict | list | tuple):
                stack += value.values() if isinstance(value, dict) else value
    return None


def load_inert(file: File) -> Any:
    """Unpickle a `torch.save` file. Tensors become `SavedTensor`, unknown objects `Inert`."""
    with file.open() as stream:
        try:
            return _Unpickler(file, stream).load()
        except Exception as error:
            cause = f"it is truncated, or not a plain torch.save archive ({error})."
            raise load_error(file.path, cause) from error


class _Unpickler(pickle.Unpickler):
    """Unpickles the archive's `data.pkl` without importing anything or reading any tensor."""

    def __init__(self, file: File, stream: Stream) -> None:
        self._file, self._stream = file, stream
        with zipfile.ZipFile(stream) as archive:
            self._records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if any(info.compress_type != zipfile.ZIP_STORED for info in self._records.values()):
                raise ValueError("it is compressed")
            if order := self._records.get("byteorder"):
                if archive.read(order).decode() != sys.byteorder:
                    raise ValueError("it has another byte order")
            super().__init__(io.BytesIO(archive.read(self._records["data.pkl"])))

    def find_class(self, module: str, name: str) -> Any:
        """Return a harmless substitute for a global that the pickle names.

        Functions and classes are made anew each time, since a pickle can set attributes on them.
        """
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module.partition(".")[0] == "torch":
            if name == "Size":
                return torch.Size
            if isinstance(dtype := _STORAGES.get(name, vars(torch).get(name)), torch.dtype):
                return dtype
            if name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
                return lambda *arguments: self._tensor(*arguments)
            if name.startswith("_rebuild_parameter"):
                return lambda tensor, *_: tensor
            if name == "_rebuild_from_type_v2":  # a tensor with attributes
                return lambda *arguments: _with_attributes(*arguments)
        if module in ("builtins", "__builtin__") and name == "getattr":  # as for a nested class
            return lambda owner, inner: _inert_class(f"{getattr(owner, 'name', '')}.{inner}")
        return _inert_class(f"{module}.{name}")

    def persistent_load(self, saved: Any) -> tuple[zipfile.ZipInfo, torch.dtype]:
        _, dtype, key, *_ = saved
        return self._records[f"data/{key}"], dtype

    def _tensor(
        self, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any
    ) -> SavedTensor:
        record, dtype = storage
        dtype = next((extra for extra in rest if isinstance(extra, torch.dtype)), dtype)
        if any(isinstance(extra, dict) and extra for extra in rest):
            raise ValueError("a tensor is stored negated or conjugated")
        view = View(tuple(shape), tuple(strides), offset)
        is_inside = not view.numel or view.end * dtype.itemsize <= record.file_size
        if min((offset, *shape, *strides)) < 0 or not is_inside:
            raise ValueError("a tensor lies outside its storage")
        return SavedTensor(self._file, data_offset(self._stream, record), view, dtype)


def _inert_class(name: str) -> type:
    return type("Inert", (Inert,), {"name": name})


def _with_attributes(rebuild: Any, cls: Any, arguments: Any, state: Any) -> Any:
    """Rebuild a tensor that was pickled with attributes.

    A subclass without memory of its own, such as DTensor, has its values in those attributes, so it
    becomes an `Inert` that keeps them. For any other tensor they are dropped.
    """
    tensor = rebuild(*arguments)
    return tensor if isinstance(tensor, SavedTensor) else cls(tensor, state)
