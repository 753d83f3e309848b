"""Announces the graph captures of this process to the library, before they begin.

The library learns that freed memory is safe to move from an event over the whole context, and such
an event invalidates any capture in progress. PyTorch tells the adapter of each capture, and CuPy's
capture functions are wrapped here to do the same. Once a library that may capture without
announcing it is imported, pagewell stops recording such events.
"""

import functools
import os
from collections.abc import Callable
from ctypes import c_uint64, c_void_p
from typing import Any

from ._imports import after_import
from ._native import api, captures_are_announced, manager

_SILENT = ("cuda.core", "jax", "onnxruntime", "paddle", "tensorflow", "tensorrt", "torch", "warp")

# The libraries that are imported and may capture, and those whose captures are announced.
_capturing: set[str] = set()
_announcing: set[str] = set()

# The manager and capture group of each stream that CuPy is capturing, by its handle.
_open: dict[int, list[tuple[c_void_p, int]]] = {}


@functools.cache
def watch() -> None:
    # NCCL would register a graph's buffers with other GPUs, as if each were one plain allocation.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    _tell()
    after_import("cupy", _watch_cupy)
    for name in _SILENT:
        after_import(name, lambda module: _note_capturing(module.__name__))


def note_announcing(name: str) -> None:
    _announcing.add(name)
    watch()
    _tell()


def _note_capturing(name: str) -> None:
    _capturing.add(name)
    _tell()


def _tell() -> None:
    captures_are_announced(_capturing <= _announcing)


def _close(stream: int) -> None:
    if groups := _open.get(stream):
        api.release_capture_group(*groups.pop())


def _watch_cupy(cupy: Any) -> None:
    runtime = cupy.cuda.runtime

    def handle(stream: Any) -> int:
        return int(getattr(stream, "ptr", stream))

    def announcing(begin: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(begin)
        def announce_and_begin(stream: Any, *args: Any, **kwargs: Any) -> Any:
            device, group = getattr(stream, "device_id", -1), c_uint64()
            owner = manager(device if device >= 0 else runtime.getDevice())
            api.begin_capture_group(owner, group)
            _open.setdefault(handle(stream), []).append((owner, group.value))
            try:
                return begin(stream, *args, **kwargs)
            except BaseException:
                _close(handle(stream))
                raise

        return announce_and_begin

    def closing(end: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(end)
        def end_and_close(stream: Any) -> Any:
            try:
                return end(stream)
            finally:
                _close(handle(stream))

        return end_and_close

    try:
        streams = cupy.cuda.stream._BaseStream
        streams.begin_capture = announcing(streams.begin_capture)
        streams.end_capture = closing(streams.end_capture)
        runtime.streamBeginCapture = announcing(runtime.streamBeginCapture)
        runtime.streamEndCapture = closing(runtime.streamEndCapture)
    except (AttributeError, TypeError):
        _note_capturing("cupy")
