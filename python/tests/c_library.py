"""The C library through ctypes, for the scripts of the tests."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

from pagewell._native import LIBRARY

MIB = 1 << 20
library = ctypes.CDLL(str(LIBRARY))
library.pagewell_last_error.restype = c_char_p


class Failed(Exception):
    pass


class Manager:
    """Any function that takes a manager is a method, without its prefix."""

    def __init__(self, function, *arguments):
        self.pointer = c_void_p()
        assert getattr(library, f"pagewell_{function}")(*arguments, byref(self.pointer)) == 0

    def __getattr__(self, name):
        def call(*arguments):
            status = getattr(library, f"pagewell_{name}")(self.pointer, *arguments)
            if status:
                raise Failed(status, library.pagewell_last_error().decode())

        return call

    def allocate(self, size, stream=None, persistent=0, shareable=0):
        pointer, options = c_void_p(), (c_uint64 * 4)(0, persistent, 0, shareable)
        self.alloc_with(c_size_t(size), stream, options, c_size_t(32), byref(pointer))
        return pointer

    def reserved_and_asleep(self):
        usage = (c_uint64 * 14)()
        self.get_usage(usage, c_size_t(ctypes.sizeof(usage)))
        return usage[3], usage[13]
