"""Holds a stream back until the host lets it go. A deadlock is broken, and reported."""

import ctypes
import threading

PATIENCE = 3


class Stuck(Exception):
    pass


class Gate:
    """A word of pinned memory, which a stream can wait for."""

    def __init__(self):
        self.driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert self.driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(4), 0) == 0
        self.word, self.closings = ctypes.c_uint32.from_address(address.value), 0
        self.open()

    def close(self, stream):
        self.closings += 1
        arguments = ctypes.c_void_p(stream), ctypes.byref(self.word), self.closings, 0
        assert self.driver.cuStreamWaitValue32_v2(*arguments) == 0
        self.watchdog = threading.Timer(PATIENCE, self.open)
        self.watchdog.start()

    def open(self):
        self.word.value = self.closings

    def let_go(self):
        was_forced = self.word.value == self.closings
        self.watchdog.cancel()
        self.open()
        if was_forced:
            raise Stuck
