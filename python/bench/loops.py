"""Endless loops of PyTorch work. Each yields a count of steps after every short piece."""

import random
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

GPU = torch.device("cuda:0")


def repeat(step: Callable[[], object], steps: int) -> Iterator[int]:
    while True:
        for _ in range(steps):
            step()
        yield steps


def empty_small() -> Iterator[int]:
    return repeat(lambda: torch.empty(256, device=GPU), 1000)


def empty_large() -> Iterator[int]:
    return repeat(lambda: torch.empty(1 << 21, device=GPU), 1000)


def tiny_add() -> Iterator[int]:
    x = torch.ones(16, device=GPU)
    return repeat(lambda: x + x, 500)


def tiny_model() -> Iterator[int]:
    """Training steps whose time is that of their launches."""
    with GPU:
        layers = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(12)]
        model, batch = nn.Sequential(*layers), torch.randn(32, 64)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return repeat(step, 2)


def decoding() -> Iterator[int]:
    """Requests of 100 tokens. Each token copies the key-value cache into a longer one."""
    sizes = random.Random(1)
    while True:
        batch, prompt = sizes.randint(4, 24), sizes.randint(200, 1800)
        token = torch.ones(batch, 8, 1, 128, device=GPU, dtype=torch.bfloat16)
        cache = [token.repeat(1, 1, prompt, 1) for _ in range(32)]
        for _ in range(100):
            for layer in range(len(cache)):
                cache[layer] = torch.cat([cache[layer], token], dim=2)
            torch.cuda.synchronize()
        cache.clear()
        yield 100


def varying_lengths(after_step: Callable[[], None] = lambda: None) -> Iterator[int]:
    """A transformer that is trained on a new length every step."""
    sizes, words = random.Random(1), 32000
    with GPU:
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
        layers = nn.TransformerEncoder(layer, 8, enable_nested_tensor=False)
        model = nn.Sequential(nn.Embedding(words, 768), layers, nn.Linear(768, words))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        text = torch.randint(words, (8, sizes.randint(384, 1280)), device=GPU)
        # cuDNN's attention makes a plan for each new length, which takes longer than the step.
        with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            loss = nn.functional.cross_entropy(model(text).flatten(0, 1), text.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()

    return repeat(step, 2)


def emptied_cache() -> Iterator[int]:
    """The same, with `empty_cache()` after every step."""
    return varying_lengths(torch.cuda.empty_cache)
