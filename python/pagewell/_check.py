"""The check mode: its findings, and the lines of Python that they name."""

import atexit
import contextlib
import ctypes
import dataclasses
import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from ._errors import PagewellError
from ._native import api, encode
from ._pool import manager_of

# The fields of `Frames` in the library, in its order.
_FUNCTIONS = (
    "Py_IsInitialized",
    "PyGILState_GetThisThreadState",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyErr_Fetch",
    "PyErr_Restore",
    "PyThreadState_GetFrame",
    "PyFrame_GetBack",
    "PyFrame_GetCode",
    "PyFrame_GetLineNumber",
    "PyObject_GetAttrString",
    "PyUnicode_AsUTF8",
    "Py_IncRef",
    "Py_DecRef",
)
_FAULTS = dict(enumerate(["overrun", "underrun", "write after free", "leak", "held by graph"], 1))
_TEXTS = ("label", "made_at", "freed_at", "text")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """A fault that the check mode has found. Later releases may add fields."""

    fault: str
    """``"overrun"``, ``"underrun"`` or ``"write after free"``."""
    offset: int
    """The first byte that was wrongly written, from the start of the allocation."""
    size: int
    label: str | None
    made_at: str
    freed_at: str | None
    text: str
    """The whole report."""

    def __str__(self) -> str:
        return self.text


class _CFinding(ctypes.Structure):
    _fields_ = [
        ("fault", c_int32),
        ("offset", c_int64),
        ("size", c_uint64),
        ("number_allocs", c_uint64),
        *((name, c_char_p) for name in _TEXTS),
    ]


_Callback = CFUNCTYPE(None, POINTER(_CFinding), c_void_p)
# Another thread may still be inside a callback that has been replaced, so none is ever dropped.
_callbacks: list[tuple[c_void_p, Any]] = []


def check(device: int | None = None) -> int:
    """Waits for the GPU, and examines every margin and all the freed memory that is held back.

    Returns the number of faults that have been found so far, which is 0 if the check mode is off.
    """
    faults = c_uint64()
    api.check(manager_of(device), faults)
    return faults.value


def on_finding(callback: Callable[[Finding], object], device: int | None = None) -> None:
    """Has `callback` get each fault that the check mode finds, in place of standard error.

    It may run on any thread, inside any operation. Leaks are listed once Python has ended, and so
    always go to standard error.
    """

    def convert(pointer: Any, _user: object) -> None:
        found = pointer.contents
        texts = {name: getattr(found, name) for name in _TEXTS}
        texts = {name: text if text is None else text.decode() for name, text in texts.items()}
        fault = _FAULTS.get(found.fault, "other")
        callback(Finding(fault=fault, offset=found.offset, size=found.size, **texts))

    _callbacks.append((manager_of(device), _Callback(convert)))
    api.on_finding(*_callbacks[-1], None)


@atexit.register
def _stop_callbacks(owner: int = os.getpid()) -> None:
    """A callback cannot run once the interpreter has ended, so it gets its last findings now."""
    for manager, _ in _callbacks if os.getpid() == owner else []:
        with contextlib.suppress(PagewellError):
            api.check(manager, c_uint64())
        api.on_finding(manager, None, None)


def _introduce_frames() -> None:
    functions = [ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0 for name in _FUNCTIONS]
    package = encode(os.path.dirname(__file__) + os.sep)
    api.internal_introduce_frames((c_size_t * len(functions))(*functions), package)


_introduce_frames()
