"""Lets the library tell which thread or asyncio task allocates, without the interpreter's lock.

Python has no call for that. Each task runs in a `contextvars.Context` of its own, and a thread's
state points to its current context, so the library reads that pointer.
"""

import contextvars
import ctypes
import functools
import itertools
from ctypes import POINTER, c_size_t, c_void_p

from ._native import api

_FUNCTIONS = ("PyGILState_GetThisThreadState", "PyEval_SaveThread", "PyEval_RestoreThread")

_this_thread = ctypes.PYFUNCTYPE(POINTER(c_size_t))((_FUNCTIONS[0], ctypes.pythonapi))


@functools.cache
def _context_word() -> int:
    probe = contextvars.Context()
    state = _this_thread()
    return probe.run(lambda: next(at for at in itertools.count() if state[at] == id(probe)))


@functools.cache
def introduce() -> None:
    functions = [ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0 for name in _FUNCTIONS]
    api.internal_introduce_python((c_size_t * 4)(*functions, _context_word()))


def present_context() -> object:
    introduce()
    # A thread has no context until something asks for it.
    contextvars.copy_context()
    return ctypes.cast(_this_thread()[_context_word()], ctypes.py_object).value
