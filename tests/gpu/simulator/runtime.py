"""The bindings that a CPU-only build lacks. Above them, `torch.cuda` runs as it is written."""

import ctypes
import warnings
from types import SimpleNamespace

import torch
from torch import _C, cuda

_kernels = torch.library.Library("aten", "IMPL")


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):  # the inherited one refuses subclasses of torch.Event
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _identity(stream):
    return stream.stream_id, stream.device_index, stream.device_type


def _exchange_device(index):
    return -1 if index < 0 else _C._accelerator_exchangeDevice(index)


def _properties(index):
    sizes = {"total_memory": _C._accelerator_getMemoryInfo(index)[1], "multi_processor_count": 108}
    sizes |= {"memory_clock_rate": 1_593_000, "memory_bus_width": 5120}
    return SimpleNamespace(name="Simulated GPU", major=8, minor=0, **sizes)


def _mend_storages(library):
    """Creating and resizing a storage reach CUDA's allocator directly, not by the dispatcher."""
    base = _C.StorageBase

    def new(cls, *args, **options):
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, **options)
        content = args[0] if args else 0
        make = torch.empty if isinstance(content, int) else torch.tensor
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
            return make(content, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self, size):
        if self.device.type != "cuda" or size < 0:
            return base.resize_(self, size)
        library.resize_storage(ctypes.c_void_p(self._cdata), ctypes.c_size_t(size))
        return self

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize_


def _addmm_into_wider(tensor, first, second, out_dtype, *, out, **scales):
    """The CPU has no kernel that accumulates half precision into float32."""
    return torch.addmm(tensor, first.to(out_dtype), second.to(out_dtype), out=out, **scales)


def _mm_into_wider(first, second, out_dtype, *, out=None):
    return torch.mm(first.to(out_dtype), second.to(out_dtype), out=out)


def _histogram(tensor, bins=100, min=0, max=0):
    """The CPU's kernel takes no integers."""
    counts = torch.empty(bins, dtype=torch.float64, device=tensor.device)
    return torch.histc(tensor.double(), bins, min, max, out=counts).to(tensor.dtype)


def install(library):
    generators = tuple(torch.ops.simgpu.generators())
    bindings = {
        "init": lambda: setattr(cuda, "default_generators", generators),
        "getDeviceCount": lambda: len(generators),
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": _C._accelerator_setDeviceIndex,
        "getArchFlags": lambda: "sm_80",
        "hasPrimaryContext": lambda index: cuda.is_initialized(),
        "canDeviceAccessPeer": lambda index, peer: index != peer,
        "synchronize": lambda: _C._accelerator_synchronizeDevice(cuda.current_device()),
        "getCurrentStream": lambda index: _identity(_C._accelerator_getStream(index)),
        "getCurrentRawStream": lambda index: _C._accelerator_getStream(index).stream_id,
        "getDefaultStream": lambda index: (0, *_identity(_C._accelerator_getStream(index))[1:]),
        "setStream": lambda **identity: _C._accelerator_setStream(torch.Stream(**identity)),
        "emptyCache": _C._accelerator_emptyCache,
        "memoryStats": _C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": _C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
    }
    vars(_C).update({f"_cuda_{name}": function for name, function in bindings.items()})
    # What `torch.cuda` looked up once, when it was imported.
    cuda.Stream, cuda.Event = cuda.streams.Stream, cuda.streams.Event = Stream, Event
    cuda._exchange_device = _exchange_device
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # dynamo wants two objects
    cuda._cudart = SimpleNamespace(cudaMemGetInfo=_C._accelerator_getMemoryInfo)
    cuda._get_device_properties = _properties
    cuda._device_count_nvml = lambda: len(generators)
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    marks = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    cuda.nvtx._nvtx = SimpleNamespace(**dict.fromkeys(marks, lambda *args: 0))
    torch.backends.cuda.is_built = lambda: True
    _mend_storages(library)
    _kernels.impl("addmm.dtype_out", _addmm_into_wider, "CUDA")
    _kernels.impl("mm.dtype", _mm_into_wider, "CUDA")
    _kernels.impl("mm.dtype_out", _mm_into_wider, "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about taking the place of the CPU's kernel
        _kernels.impl("histc", _histogram, "CUDA")
