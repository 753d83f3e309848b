"""A side-stream prefetcher with record_stream, and a slow consumer."""

import random

import torch

random.seed(0)
side, busy, wrong = (
    torch.cuda.Stream(),
    torch.randn(4096, 4096, device="cuda"),
    torch.zeros((), device="cuda"),
)
for step in range(300):
    host = torch.full((random.randint(1, 4 << 20),), float(step), pin_memory=True)
    with torch.cuda.stream(side):
        batch = host.cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    batch.record_stream(torch.cuda.current_stream())
    busy @ busy
    wrong += (batch != step).sum()
print(f"> wrong values {wrong.item():.0f}")
print(f"~ peak: {torch.cuda.max_memory_reserved() >> 20}")
