"""A whole training step in one CUDA graph, as in PyTorch's CUDA notes."""

import os

import torch
from torch import nn

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(512, 8, 2048, dropout=0.0, batch_first=True)
model = nn.TransformerEncoder(layer, 8).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, capturable=True)
x, y = torch.randn(2, 16, 512, 512, device="cuda")


def step():
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        optimizer.zero_grad()
        step()
torch.cuda.current_stream().wait_stream(side)
eager = torch.cuda.max_memory_reserved() >> 20
graph = torch.cuda.CUDAGraph()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    loss = step()
for _ in range(10):
    graph.replay()
print(f"> loss {loss.item():.7f}")
print(f"~ eager: {eager}\n~ graphed: {torch.cuda.memory_reserved() >> 20}")
