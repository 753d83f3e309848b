"""Runs CuPy's arrays on pagewell."""

import functools
import importlib
from typing import Any

from . import _captures, _interpreter, _pool
from ._config import Config, configure
from ._cupy_streams import streams
from ._errors import PagewellError
from ._native import api, manager

__all__ = ["install", "record_stream"]


def _import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise PagewellError(f"CuPy cannot be imported: {error}") from error


def install(config: Config = None) -> None:
    """Makes pagewell CuPy's default memory pool. Arrays that already exist stay in CuPy's own.

    Running out of memory then raises an error that is both CuPy's ``OutOfMemoryError`` and ours.
    """
    cupy = _import_cupy()
    configure(config)
    cupy.cuda.set_allocator(_replace_default_pool(cupy).malloc)


@functools.cache
def _replace_default_pool(cupy: Any) -> Any:
    from ._cupy_pool import Pool

    _interpreter.introduce()
    _captures.watch()
    _pool.device_getters.append(cupy.cuda.runtime.getDevice)
    cupy._default_memory_pool = Pool(cupy.get_default_memory_pool())
    return cupy._default_memory_pool


def record_stream(array: Any, stream: Any) -> None:
    """Says that `stream` uses an array that was made on another, as PyTorch's method does.

    Once the array is freed, no stream reuses its memory until `stream` has finished the work that
    was queued on it at the free. That includes the stream that made the array.
    """
    memory = array.data.mem
    if memory.size > 0:
        streams.introduce(_import_cupy(), memory.device_id, stream)
        api.use_on_stream(manager(memory.device_id), memory.ptr, stream.ptr)
