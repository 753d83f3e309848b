"""Training steps under torch.compile, in the mode given."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
model = (
    nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 256))
    .cuda()
    .bfloat16()
)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
compiled = torch.compile(model, mode=sys.argv[1])
for _ in range(6):
    loss = (
        compiled(torch.randn(256, 256, device="cuda", dtype=torch.bfloat16)).float().square().mean()
    )
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"> loss {loss.item():.5f}")
print(f"~ peak: {torch.cuda.max_memory_reserved() >> 20}")
