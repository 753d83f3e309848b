"""Forks after CUDA is in use: a worker pool, and a child that drops its tensors and exits."""

import multiprocessing
import os
import sys

import torch

x = torch.ones(1 << 24, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    y = torch.ones(1 << 24, device="cuda")
torch.cuda.synchronize()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print("> pool", pool.map(abs, [-1, -2]))
if (child := os.fork()) == 0:
    del x, y
    sys.exit(0)
print(
    "> child's exit",
    os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]),
    "parent's sum",
    (x + y).sum().item(),
)
