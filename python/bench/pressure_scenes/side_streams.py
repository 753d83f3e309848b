"""Copies on a side stream, which the main stream's work should not have to wait for."""

import random
import statistics
import time
from functools import partial
from typing import Any

import torch
from torch import nn

from .card import GIB, MIB, clear, empty, leaving, milliseconds


def checkpoint() -> dict[str, float]:
    """Training beside 40 GiB of idle weights. Every eighth step starts to save the model."""
    main, side, _frozen = torch.cuda.current_stream(), torch.cuda.Stream(), empty(40 * GIB)
    with torch.device("cuda"):
        layers = [(nn.Linear(4096, 16_384), nn.GELU(), nn.Linear(16_384, 4096)) for _ in range(16)]
        model = nn.Sequential(*(part for layer in layers for part in layer)).bfloat16()
        batch = torch.randn(2048, 4096).bfloat16()
    host = torch.empty(128 * MIB, dtype=torch.uint8, pin_memory=True)

    def save() -> None:
        copies = [it.detach().clone().view(torch.uint8).flatten() for it in model.parameters()]
        side.wait_stream(main)
        with torch.cuda.stream(side):
            for copy in copies:
                host[: copy.numel()].copy_(copy, non_blocking=True)
                copy.record_stream(side)

    plain: list[float] = []
    saving: list[float] = []
    for step in range(48):
        start, saves = time.perf_counter(), step % 8 == 7
        if saves:
            save()
        model(batch).float().square().mean().backward()
        model.zero_grad()
        main.synchronize()
        (saving if saves else plain).append((time.perf_counter() - start) * 1e3)
    return {
        "a plain step, ms": statistics.median(plain),
        "a step that starts a save, ms": statistics.median(saving),
    }


def offload(room_mib: int) -> dict[str, float]:
    """Each layer's weights are fetched from pinned memory while the layer before runs."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    host = torch.full((8192, 8192), 1 / 8192, dtype=torch.bfloat16).pin_memory()

    def fetch() -> tuple[Any, Any]:
        with torch.cuda.stream(side):
            return host.to("cuda", non_blocking=True), side.record_event()

    def step(tokens: int) -> None:
        x, coming = torch.ones(tokens, 8192, device="cuda", dtype=torch.bfloat16), [fetch()]
        for layer in range(16):
            weights, arrival = coming.pop()
            main.wait_event(arrival)
            weights.record_stream(main)
            coming += [fetch()] if layer < 15 else []
            x = x @ weights

    step(80 * 128)
    clear()
    draw = random.Random(0)
    with leaving(room_mib * MIB - torch.cuda.memory_reserved()):
        try:
            times = [milliseconds(partial(step, 128 * draw.randint(80, 128))) for _ in range(20)]
        except torch.OutOfMemoryError:
            return {"a warm step, ms": float("inf")}
    return {"a warm step, ms": statistics.mean(times[8:])}
