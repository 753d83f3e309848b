"""CuPy's `MemoryPool`, over pagewell. Importing this imports CuPy."""

import ctypes
import gc
from ctypes import c_char_p, c_size_t, c_uint64, c_void_p, py_object
from typing import Any

import cupy
from cupy_backends.cuda import stream as cupy_streams

from . import _errors, _pool
from ._cupy_streams import streams
from ._native import LIMIT_OF_CUPY, UNLIMITED, address_of, api, manager

# CuPy's pool rounds sizes up to this. The check mode does not, so that it sees a small overrun.
_UNIT = 512
_ALLOC, _COUNT, _FREE = (address_of(f"internal_cupy_{it}") for it in ("alloc", "count", "free"))
_MOST_DEVICES = 256


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError, _errors.OutOfMemoryError):  # type: ignore[misc]
    def __init__(self, message: str) -> None:
        BaseException.__init__(self, message)

    def __reduce__(self) -> tuple[Any, ...]:
        return _errors.OutOfMemoryError, self.args


class _Account(ctypes.Structure):
    """`Account` in the library."""

    _fields_ = (("manager", c_void_p), ("live_bytes", c_uint64), ("limit", c_uint64))


def _current_stream_function() -> int:
    """The address of the C function that gives CuPy's current stream, or zero if it has none."""
    capsule = getattr(cupy_streams, "__pyx_capi__", {}).get("get_current_stream_ptr")
    pointer = ctypes.PYFUNCTYPE(c_size_t, py_object, c_char_p)
    try:
        return int(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"intptr_t (void)"))
    except ValueError:
        return 0


def _leaked(value: Any) -> Any:
    """Arrays are still freed while the interpreter clears its modules, so this is never freed."""
    ctypes.pythonapi.Py_IncRef(py_object(value))
    return value


_by_device = _leaked((c_void_p * _MOST_DEVICES)())
# `Accounts` in the library.
_ACCOUNTS = ctypes.addressof(
    _leaked((c_size_t * 3)(_current_stream_function(), ctypes.addressof(_by_device), _MOST_DEVICES))
)
_try_quickly = cupy.cuda.memory.CFunctionAllocator(_ACCOUNTS, _ALLOC, _FREE, None).malloc


def _is_alone() -> bool:
    """Whether CuPy has the manager to itself, so that all that is reserved counts as CuPy's."""
    return len(_pool.device_getters) == 1


class Pool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """Replaces CuPy's pool `former`.

    `former` keeps the arrays that it has allocated, and still parses and stores CuPy's limits.
    """

    def __init__(self, former: Any) -> None:
        super().__init__()
        self._former = former
        self._accounts: dict[int, _Account] = {}
        self._unit = _UNIT

    def _account(self, device: int) -> _Account:
        if device not in self._accounts:
            account = self._accounts.setdefault(device, _leaked(_Account(manager(device))))
            # CuPy enables peer access whenever it needs to, without telling the allocator.
            api.internal_open_to_all_peers(account.manager)
            self._apply_limit(account)
            api.internal_is_checking(account.manager, is_checking := ctypes.c_bool())
            self._unit = 1 if is_checking else self._unit
        _by_device[device] = ctypes.addressof(self._accounts[device])
        return self._accounts[device]

    def _apply_limit(self, account: _Account) -> None:
        account.limit = self._former.get_limit()
        reserved = account.limit if account.limit and _is_alone() else UNLIMITED
        api.internal_set_limit(account.manager, LIMIT_OF_CUPY, reserved)

    def malloc(self, size: int) -> Any:
        if size <= 0:
            return self._former.malloc(size)
        pointer = _try_quickly((size + self._unit - 1) & -self._unit)
        return pointer if pointer.ptr else self._malloc_or_raise(size)

    def _malloc_or_raise(self, size: int) -> Any:
        device = cupy.cuda.runtime.getDevice()
        account, stream = self._account(device), cupy.cuda.get_current_stream()
        size = (size + self._unit - 1) & -self._unit
        streams.introduce(cupy, device, stream)
        try:
            try:
                return _allocate(account, size, device, stream.ptr)
            except _errors.OutOfMemoryError:
                # Some arrays may be kept alive only by reference cycles.
                gc.collect()
                self._former.free_all_blocks()
                return _allocate(account, size, device, stream.ptr)
        except _errors.OutOfMemoryError as error:
            raise OutOfMemoryError(str(error)) from None
        except _errors.StateError:
            # pagewell cannot follow the capture of a stream that CuPy does not own.
            return self._former.malloc(size)

    def free_all_blocks(self, stream: Any = None) -> None:
        self._former.free_all_blocks(stream)
        _pool.trim(cupy.cuda.runtime.getDevice())

    def used_bytes(self) -> int:
        own = self._account(cupy.cuda.runtime.getDevice()).live_bytes
        return int(own + self._former.used_bytes())

    def free_bytes(self) -> int:
        cached = _pool.usage(cupy.cuda.runtime.getDevice()).bytes_cached
        return int(cached + self._former.free_bytes())

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        pages = _pool.snapshot(cupy.cuda.runtime.getDevice())["pages"]
        return int(sum(not page["blocks"] for page in pages) + self._former.n_free_blocks())

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        self._former.set_limit(size, fraction)
        self._apply_limit(self._account(cupy.cuda.runtime.getDevice()))

    def get_limit(self) -> int:
        return int(self._former.get_limit())


def _allocate(account: _Account, size: int, device: int, stream: int) -> Any:
    if 0 < account.limit < account.live_bytes + size:
        raise _errors.OutOfMemoryError(
            f"{size:,} bytes do not fit beside CuPy's {account.live_bytes:,}, under its limit of "
            f"{account.limit:,}"
        )
    pointer = c_void_p()
    try:
        api.alloc(account.manager, size, stream, pointer)
    finally:
        # Give the memory an owner that will free it, even if a signal handler has raised.
        if pointer.value:
            arguments = (size, _ACCOUNTS, _COUNT, _FREE, device)
            memory = cupy.cuda.memory.CFunctionAllocatorMemory(*arguments)
            memory.ptr = pointer.value
    return cupy.cuda.MemoryPointer(memory, 0)
