"""The least room in which a job finishes, above 40 GiB of frozen weights."""

import random
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from .card import GIB, MIB, clear, empty, leaving

VOCABULARY = 128_256
LAYER_MIB = (32, 8, 8, 32, 112, 112, 112)
# The search runs from the live peak to a quarter above it, and ends this close to the answer.
PRECISION = 16 * MIB


def llama(layers: int, key_value_heads: int, vocabulary: int = VOCABULARY) -> Any:
    # cuDNN's attention compiles for each new shape, which would hide all else.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=key_value_heads,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def live_peak_in(room: int | None, job: Callable[[], None]) -> int | None:
    """The job's live peak, or None if it runs out of memory."""
    clear()
    base = torch.cuda.memory_allocated()
    unused = torch.cuda.memory_reserved() - base
    torch.cuda.reset_peak_memory_stats()
    with leaving(None if room is None else room - unused):
        try:
            job()
        except RuntimeError:
            # Libraries that find no memory of their own raise other errors than PyTorch does.
            if room is None:
                raise
            return None
    return int(torch.cuda.max_memory_allocated() - base)


def least_room(job: Callable[[], None]) -> dict[str, float]:
    layers = 40 * GIB // (sum(LAYER_MIB) * MIB)
    _frozen = [empty(size * MIB) for size in LAYER_MIB * layers]
    # The first run loads the kernels, which take memory of their own.
    live_peak_in(None, job)
    live = live_peak_in(None, job) or 0
    fails, finishes = live, live * 5 // 4
    while finishes - fails > PRECISION:
        room = (fails + finishes) // 2
        fails, finishes = (fails, room) if live_peak_in(room, job) else (room, finishes)
    return {"live MiB": live / MIB, "least room, MiB": finishes / MIB}


def finetune(steps: int, seed: int) -> dict[str, float]:
    """Llama with gradient checkpointing and AdamW, on batches of 4 x 256 to 2,048 tokens."""

    def job() -> None:
        model, lengths = llama(6, 8).train(), random.Random(seed)
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        for _ in range(steps):
            optimizer.zero_grad()
            tokens = torch.randint(VOCABULARY, (4, lengths.randint(256, 2048)), device="cuda")
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()

    return least_room(job)


def generate(steps: int) -> dict[str, float]:
    """Llama decoding with a growing cache. A new, prefilled batch comes every 20 tokens."""

    def serve(model: Any, batch: int, length: int) -> None:
        cache, shape = DynamicCache(config=model.config), (batch, 16, length, 128)
        for layer in range(12):
            halves = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
            cache.update(*halves, layer)
        token = torch.zeros(batch, 1, dtype=torch.long, device="cuda")
        for _ in range(20):
            token = model(token, past_key_values=cache).logits.argmax(-1)

    def job() -> None:
        model, shapes = llama(12, 16).eval(), random.Random(2)
        with torch.inference_mode():
            for _ in range(steps // 20):
                serve(model, shapes.randint(48, 96), shapes.randint(900, 1800))

    return least_room(job)
