"""Runs CuPy's arrays on pagewell."""

import contextlib
import gc
import importlib
import sys
import threading
from ctypes import c_void_p
from typing import Any

from . import _pool
from ._config import Config, configure
from ._errors import OutOfMemoryError, PagewellError
from ._native import api, manager

__all__ = ["install", "record_stream"]

# Handles up to this one stand for the default and per-thread streams.
_BUILT_IN = 2


def _owns_its_handle(cupy: Any, stream: Any) -> bool:
    """An `ExternalStream` or one `from_external` does not, so keeping it cannot keep that alive."""
    return type(stream) is cupy.cuda.Stream and getattr(stream, "_foreign_stream_ref", None) is None


class _Streams:
    """The streams that are registered, each kept alive until nothing else refers to it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._kept: dict[tuple[int, int], list[Any]] = {}

    def introduce(self, cupy: Any, device: int, stream: Any) -> None:
        key = (device, id(stream))
        if stream.ptr <= _BUILT_IN or key in self._kept or not _owns_its_handle(cupy, stream):
            return
        with self._lock:
            self._retire_unused()
            if key not in self._kept:
                api.register_stream(manager(device), stream.ptr)
                self._kept[key] = [stream]

    def _retire_unused(self) -> None:
        alone = [object()]
        for key, kept in list(self._kept.items()):
            if sys.getrefcount(kept[0]) <= sys.getrefcount(alone[0]):
                # During a graph capture it fails, and is tried again later.
                with contextlib.suppress(PagewellError):
                    api.retire_stream(manager(key[0]), kept[0].ptr)
                    del self._kept[key]


_streams = _Streams()
# The streams of each allocation, so that none is retired while it may still be given work on it.
_users: dict[int, list[Any]] = {}
_installed: list[object] = []


def _import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise PagewellError(f"CuPy cannot be imported: {error}") from error


def install(config: Config = None) -> None:
    """Makes pagewell CuPy's allocator. Arrays that already exist stay in CuPy's own pool.

    Running out of memory then raises an error that is both CuPy's ``OutOfMemoryError`` and ours.
    """
    cupy = _import_cupy()
    configure(config)
    if _installed:
        cupy.cuda.set_allocator(_installed[0])
        return

    def describe(error: BaseException, message: str) -> None:
        BaseException.__init__(error, message)

    bases = (cupy.cuda.memory.OutOfMemoryError, OutOfMemoryError)
    members = {"__init__": describe, "__reduce__": lambda error: (OutOfMemoryError, error.args)}
    out_of_memory = type("OutOfMemoryError", bases, members)
    # Bound here, because arrays are still freed while the interpreter clears its modules.
    users, release, managers = _users, api.free, dict[int, c_void_p]()

    def malloc(size: int, device: int) -> int:
        stream, pointer = cupy.cuda.get_current_stream(), c_void_p()
        _streams.introduce(cupy, device, stream)
        arguments = (managers.setdefault(device, manager(device)), size, stream.ptr, pointer)
        try:
            try:
                api.alloc(*arguments)
            except OutOfMemoryError:
                # Reference cycles may be all that keeps some arrays.
                gc.collect()
                api.alloc(*arguments)
        except OutOfMemoryError as error:
            raise out_of_memory(str(error)) from None
        address = pointer.value or 0
        users[address] = [stream]
        return address

    def free(address: int, device: int) -> None:
        streams = users.pop(address, None)
        release(managers[device], address)
        del streams

    _installed.append(cupy.cuda.PythonFunctionAllocator(malloc, free).malloc)
    cupy.cuda.set_allocator(_installed[0])
    _pool.device_getters.append(cupy.cuda.runtime.getDevice)


def record_stream(array: Any, stream: Any) -> None:
    """Says that `stream` uses an array that was made on another, as PyTorch's method does.

    Its memory is then not reused until the work that `stream` has when it is freed is done.
    """
    memory = array.data.mem
    if memory.size == 0:
        return
    _streams.introduce(_import_cupy(), memory.device_id, stream)
    api.use_on_stream(manager(memory.device_id), memory.ptr, stream.ptr)
    if all(known is not stream for known in _users.setdefault(memory.ptr, [])):
        _users[memory.ptr].append(stream)
