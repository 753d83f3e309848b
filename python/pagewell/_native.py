"""The C library, through ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import ConfigError, OutOfMemoryError, PagewellError, StateError

FOLDER = Path(__file__).resolve().parent
# Its suffix is that of an extension module, which depends on how it was built.
LIBRARY = max(FOLDER.glob("libpagewell_ffi*.so"), default=FOLDER / "libpagewell_ffi.so")
UNLIMITED = 2**64 - 1
# `LimitOf::CuPy` in the library.
LIMIT_OF_CUPY = 2

_ERRORS = {1: OutOfMemoryError, 2: OutOfMemoryError, 3: ConfigError, 5: ConfigError, 7: StateError}
_ARGUMENTS: dict[str, list[Any]] = {
    "alloc": [c_void_p, c_size_t, c_void_p, POINTER(c_void_p)],
    "allow_undeclared_uses": [c_void_p],
    "begin_capture_group": [c_void_p, POINTER(c_uint64)],
    "check": [c_void_p, POINTER(c_uint64)],
    "configure_shared": [c_char_p],
    "free": [c_void_p, c_void_p],
    "get_usage": [c_void_p, c_void_p, c_size_t],
    "internal_configure": [c_int32, c_char_p, POINTER(c_char_p)],
    "internal_enter_label": [c_size_t, c_size_t, c_char_p],
    "internal_introduce_frames": [c_void_p, c_char_p],
    "internal_introduce_python": [c_void_p],
    "internal_leave_label": [c_size_t],
    "internal_is_checking": [c_void_p, POINTER(ctypes.c_bool)],
    "internal_offload": [c_void_p, POINTER(c_char_p), c_size_t, POINTER(c_uint64)],
    "internal_open_to_all_peers": [c_void_p],
    "internal_set_limit": [c_void_p, c_int32, c_uint64],
    "internal_sleep": [c_void_p, POINTER(c_char_p), c_size_t],
    "on_finding": [c_void_p, c_void_p, c_void_p],
    "parse_size": [c_char_p, POINTER(c_uint64)],
    "record_step": [c_void_p],
    "register_stream": [c_void_p, c_void_p],
    "release_capture_group": [c_void_p, c_uint64],
    "reset_peaks": [c_void_p],
    "restore": [c_void_p, POINTER(c_uint64)],
    "retire_stream": [c_void_p, c_void_p],
    "set_limit": [c_void_p, c_uint64],
    "set_max_cached": [c_void_p, c_uint64],
    "shared": [c_int32, POINTER(c_void_p)],
    "snapshot_json": [c_void_p, POINTER(c_char_p)],
    "start_recording": [c_void_p, c_char_p],
    "stop_recording": [c_void_p],
    "trim": [c_void_p],
    "summary": [c_void_p, POINTER(c_char_p)],
    "use_on_stream": [c_void_p, c_void_p, c_void_p],
    "wake": [c_void_p],
}

try:
    _library = ctypes.CDLL(str(LIBRARY))
except OSError as error:
    raise ImportError(f"pagewell's library cannot be loaded; install with pip: {error}") from error
_library.pagewell_version.restype = c_char_p
_library.pagewell_last_error.restype = c_char_p
_library.pagewell_free_text.restype = None
_library.pagewell_captures_are_announced.restype = None
captures_are_announced = _library.pagewell_captures_are_announced


def address_of(function: str) -> int:
    return ctypes.cast(getattr(_library, f"pagewell_{function}"), c_void_p).value or 0


def _check(status: Any, _function: Any, _arguments: Any) -> Any:
    if status != 0:
        message = _library.pagewell_last_error().decode(errors="replace")
        raise _ERRORS.get(status, PagewellError)(message)


class _Functions:
    """The functions that return a status, without their prefix. A failure raises."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(_library, f"pagewell_{name}")
        function.argtypes, function.errcheck = _ARGUMENTS[name], _check
        setattr(self, name, function)
        return function


api = _Functions()
_managers: dict[int, c_void_p] = {}


def version() -> str:
    return str(_library.pagewell_version().decode())


def manager(device: int) -> c_void_p:
    """The shared manager of a device, made on first use."""
    if device not in _managers:
        if not isinstance(device, int) or not 0 <= device < 2**31:
            raise ConfigError(f"{device!r} is not a device ordinal")
        made = c_void_p()
        api.shared(device, made)
        api.allow_undeclared_uses(made)
        _managers[device] = made
    return _managers[device]


def devices_in_use() -> list[int]:
    devices = [_library.pagewell_next_shared_device(0)]
    while devices[-1] >= 0:
        devices.append(_library.pagewell_next_shared_device(devices[-1] + 1))
    return devices[:-1]


def encode(text: str) -> bytes:
    if "\0" in text:
        raise ConfigError(f"{text[:80]!r} contains a nul character")
    return text.encode(errors="surrogateescape")


def read_text(function: Any, of: c_void_p | bytes) -> str:
    """Calls a function that stores text, and returns a copy after freeing the original."""
    text = c_char_p()
    function(of, text)
    try:
        return (text.value or b"").decode()
    finally:
        _library.pagewell_free_text(text)
