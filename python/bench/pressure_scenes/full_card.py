"""Requests for nearly all of the card."""

import statistics
from typing import Any

import torch

from .card import GIB, GRANULE, MIB, clear, empty, milliseconds


def fits(size: int) -> bool:
    try:
        empty(size)
    except torch.OutOfMemoryError:
        return False
    return True


def first_step() -> dict[str, float]:
    """A server fills the card with its cache, but for 4 GiB, and then prefills."""
    empty(1).zero_()
    size = (torch.cuda.mem_get_info()[0] - 4 * GIB) // 64 // GRANULE * GRANULE
    cache: list[Any] = []

    def prefill() -> list[Any]:
        return [empty(parts * 350 * MIB).zero_() for parts in (1, 3, 4, 1)]

    return {
        "filling, ms": milliseconds(lambda: cache.extend(empty(size) for _ in range(64))),
        "the first prefill, ms": milliseconds(prefill),
        "the second prefill, ms": milliseconds(prefill),
        "later prefills, ms": statistics.median(milliseconds(prefill) for _ in range(5)),
    }


def hopeless_request() -> dict[str, float]:
    """A request that cannot fit, as in a search for the batch size."""
    _kept = empty(5 * GIB)
    size = torch.cuda.mem_get_info()[0] + GIB
    torch.cuda.reset_peak_memory_stats()
    return {
        "to fail, ms": milliseconds(lambda: fits(size)),
        "peak reserved, MiB": torch.cuda.max_memory_reserved() / MIB,
    }


def kept_results() -> dict[str, float]:
    """Small results are made between large temporaries, in a warm pool. They have 360 MiB."""
    empty(1)
    free = torch.cuda.mem_get_info()[0]
    temporaries = [empty(190 * MIB) for _ in range(120)]
    temporaries.clear()
    results = []
    for _ in range(120):
        temporaries.append(empty(190 * MIB))
        results.append(empty(3 * MIB))
    temporaries.clear()
    clear()
    return {
        "reserved after empty_cache, MiB": torch.cuda.memory_reserved() / MIB,
        "all of the card but 3 GiB then fits": fits(free - 3 * GIB),
    }
