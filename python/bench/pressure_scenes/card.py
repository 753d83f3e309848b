"""Filling the card, emptying it, and timing work on it."""

import ctypes
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

MIB, GIB = 1 << 20, 1 << 30
GRANULE = 2 * MIB


def empty(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def clear() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def clear_for_next_scene() -> None:
    """cuBLAS keeps a workspace for each stream, which would take from a later scene's room."""
    torch._C._cuda_clearCublasWorkspaces()
    clear()


def milliseconds(work: Callable[[], object]) -> float:
    """The time of some work, from an idle GPU to an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


@contextmanager
def leaving(room: int | None) -> Iterator[None]:
    """Fills the card but for `room` bytes, with memory that no allocator knows of."""
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    size = 0 if room is None else (torch.cuda.mem_get_info()[0] - room) // GRANULE * GRANULE
    if size > 0 and driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size)):
        raise RuntimeError(f"the card could not be filled with {size} bytes")
    try:
        yield
    finally:
        if pointer.value:
            driver.cuMemFree_v2(pointer)
