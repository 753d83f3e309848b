"""Threads that each serve a small model, on a stream of their own."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import nn

from .card import GIB, clear, leaving

# Requests of the first second are left out, since the cache is cold then.
WARM_UP, SECONDS = 1.0, 3.0


class Client(NamedTuple):
    fewest_tokens: int
    most_tokens: int
    longest_pause: float = 0.0
    priority: int = 0


SMALL, LARGE = Client(512, 4096, 0.002, -1), Client(65_536, 262_144)
# The figures are for the clients that are like the first.
MIXES = {"even": [Client(2048, 16_384)] * 4, "mixed": [SMALL, LARGE, LARGE]}


def answer(blocks: Any, tokens: int) -> None:
    with torch.inference_mode():
        x = torch.ones(tokens, 1024, device="cuda", dtype=torch.bfloat16)
        for block in blocks:
            x = x + block(x)
    torch.cuda.current_stream().synchronize()


def ask(blocks: Any, client: Client, seed: int, start: threading.Barrier) -> list[float | None]:
    """The milliseconds of each request after the warm-up, or None where memory ran out."""
    draw = random.Random(seed)
    latencies: list[float | None] = []
    with torch.cuda.stream(torch.cuda.Stream(priority=client.priority)):
        answer(blocks, 64)
        start.wait()
        warm = time.perf_counter() + WARM_UP
        while (before := time.perf_counter()) < warm + SECONDS:
            rows = draw.randint(client.fewest_tokens // 128, client.most_tokens // 128)
            try:
                answer(blocks, 128 * rows)
                latencies += [(time.perf_counter() - before) * 1e3] if before > warm else []
            except torch.OutOfMemoryError:
                latencies.append(None)
            time.sleep(draw.random() * client.longest_pause)
    return latencies


def serve(mix: str, room_gib: int | None) -> dict[str, float]:
    def block() -> Any:
        return nn.Sequential(
            nn.LayerNorm(1024), nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)
        )

    blocks, clients = nn.ModuleList(block() for _ in range(4)).cuda().bfloat16(), MIXES[mix]
    for tokens in (*range(512, 16_385, 512), 65_536, 262_144):
        answer(blocks, tokens)
    clear()
    start = threading.Barrier(len(clients), timeout=60)
    with leaving(room_gib and room_gib * GIB), ThreadPoolExecutor(len(clients)) as threads:
        runs = [threads.submit(ask, blocks, it, seed, start) for seed, it in enumerate(clients)]
    measured = [run.result() for run, it in zip(runs, clients, strict=True) if it == clients[0]]
    served = sorted(each for latencies in measured for each in latencies if each is not None)
    return {
        "requests a second": len(served) / SECONDS,
        "p99, ms": served[len(served) * 99 // 100] if served else float("inf"),
        "ran out of memory": sum(run.result().count(None) for run in runs),
    }
