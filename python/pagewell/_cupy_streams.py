"""Registers CuPy's streams with the library, and retires them once they are unused."""

import contextlib
import sys
import threading
from typing import Any

from ._errors import PagewellError
from ._native import api, manager

# Handles up to this one stand for the default and per-thread streams.
_BUILT_IN = 2


def _owns_its_handle(cupy: Any, stream: Any) -> bool:
    """Whether keeping `stream` alive keeps its CUDA stream alive.

    That is not so for an `ExternalStream`, or for a stream made by `from_external`.
    """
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
                # Retiring fails during a graph capture, and is tried again later.
                with contextlib.suppress(PagewellError):
                    api.retire_stream(manager(key[0]), kept[0].ptr)
                    del self._kept[key]


streams = _Streams()
