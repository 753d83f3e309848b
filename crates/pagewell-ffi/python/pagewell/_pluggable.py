"""PyTorch through `CUDAPluggableAllocator`, for where the adapter cannot be compiled."""

import ctypes
import functools
from typing import Any

from . import _pool
from ._errors import PagewellError
from ._native import FOLDER

_SHIM = str(FOLDER / "libpagewell_torch.so")
_HOOKS = {
    "set_record_stream_fn": "record_stream",
    "set_reset_fn": "empty_cache",
    "set_memory_fraction_fn": "set_memory_fraction",
    "set_begin_allocate_to_pool": "begin_pool",
    "set_end_allocate_to_pool_fn": "end_pool",
    "set_release_pool": "release_pool",
}
_kept: list[object] = []


def install(torch: Any) -> None:
    shim = ctypes.CDLL(_SHIM)
    memory = torch.cuda.memory
    allocator = memory.CUDAPluggableAllocator(_SHIM, "pagewell_torch_alloc", "pagewell_torch_free")
    for setter, hook in _HOOKS.items():
        # Without its hook, PyTorch would silently skip the feature.
        if not hasattr(allocator.allocator(), setter):
            raise PagewellError(f"PyTorch {torch.__version__} lacks the allocator hook {setter}")
        address = ctypes.cast(getattr(shim, f"pagewell_torch_{hook}"), ctypes.c_void_p).value
        getattr(allocator.allocator(), setter)(address)
    memory.change_current_allocator(allocator)
    _kept.append(allocator)

    _answer_statistics(torch)
    _mark_external_streams(torch, shim)


def _statistics(device: int) -> dict[str, Any]:
    now = _pool.usage(device)
    in_use = (now.bytes_in_use, now.peak_bytes_in_use)
    figures = {
        "allocation": (now.number_allocs, now.peak_number_allocs),
        "active": (now.number_allocs, now.peak_number_allocs),
        "allocated_bytes": in_use,
        "active_bytes": in_use,
        "requested_bytes": in_use,
        "reserved_bytes": (now.bytes_reserved, now.peak_bytes_reserved),
    }
    return {key: {"all": {"current": now, "peak": peak}} for key, (now, peak) in figures.items()}


def _answer_statistics(torch: Any) -> None:
    """`memory_allocated` and its kin all end in these functions, which would otherwise raise."""

    def summary(device: Any = None, abbreviated: bool = False) -> str:
        return _pool.summary(torch.cuda._get_device_index(device, optional=True))

    def fraction(device: int) -> float:
        now = _pool.usage(device)
        return 1.0 if now.limit is None else now.limit / now.capacity

    answers = {
        "_cuda_memoryStats": _statistics,
        "_cuda_resetPeakMemoryStats": _pool.reset_peaks,
        "_cuda_getMemoryFraction": fraction,
        # `torch.accelerator` would ask PyTorch's own allocator, and silently report nothing.
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_emptyCache": torch.cuda.empty_cache,
        "_accelerator_getDeviceStats": _statistics,
        "_accelerator_resetPeakStats": _pool.reset_peaks,
    }
    for name, answer in answers.items():
        if hasattr(torch._C, name):
            setattr(torch._C, name, answer)
    torch.cuda.memory_summary = torch.cuda.memory.memory_summary = summary


def _mark_external_streams(torch: Any, shim: ctypes.CDLL) -> None:
    """Tells the shim of the streams that PyTorch only wraps, since those can be destroyed."""

    def marking(wrap: Any) -> Any:
        @functools.wraps(wrap)
        def marked(*args: Any, **kwargs: Any) -> Any:
            stream = wrap(*args, **kwargs)
            shim.pagewell_torch_external_stream(ctypes.c_void_p(stream.cuda_stream))
            return stream

        return marked

    torch.cuda.ExternalStream.__new__ = staticmethod(marking(torch.cuda.ExternalStream.__new__))
    if hasattr(torch.cuda, "get_stream_from_external"):
        torch.cuda.get_stream_from_external = marking(torch.cuda.get_stream_from_external)
