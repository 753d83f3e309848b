"""One CUDA graph for each of N batch sizes, largest first and in one pool, as LLM servers do."""

import gc
import sys

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.RMSNorm(2048),
            nn.Linear(2048, 16384, False),
            nn.Linear(8192, 2048, False),
        )

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * value)


def reserved():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() >> 20


torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.bfloat16)
with torch.device("cuda"):
    model = nn.Sequential(*(Block() for _ in range(8)))
    inputs, outputs = torch.randn(2048, 2048), torch.empty(2048, 2048)
count = int(sys.argv[1])
sizes = [2048 * k // count for k in range(count, 0, -1)]
model(inputs)
before, growth, graphs, pool = reserved(), [], {}, torch.cuda.graph_pool_handle()
for size in sizes:
    model(inputs[:size])
    graphs[size] = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graphs[size], pool=pool):
        outputs[:size] = model(inputs[:size])
    growth.append(reserved() - before)
same = True
for size in sizes[::-1] + sizes:
    inputs.normal_()
    graphs[size].replay()
    same &= torch.equal(outputs[:size], model(inputs[:size]))
print(f"~ graphs: {growth[-1]}")
print(f"> replays equal eager: {same}")
graphs.clear()
gc.collect()
print(f"~ left: {reserved() - before}")
