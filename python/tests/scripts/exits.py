"""Exits with tensors, a graph and queued work still alive. The exit status should be 0."""

import atexit

import torch

x = torch.randn(4096, 4096, device="cuda")
x @ x
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = x @ x
side = torch.cuda.Stream()
cycle = [torch.ones(1 << 22, device="cuda")]
cycle.append(cycle)
cycle[0].record_stream(side)
for _ in range(100):
    graph.replay()
atexit.register(lambda: print("> allocated in atexit:", torch.ones(1 << 20, device="cuda").numel()))
