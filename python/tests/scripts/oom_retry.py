"""Runs out of memory under a 4 GB cap; accelerate should retry with a smaller batch."""

import torch
from accelerate.utils import find_executable_batch_size

torch.cuda.set_per_process_memory_fraction(
    (4 << 30) / torch.cuda.get_device_properties(0).total_memory
)
model = torch.nn.Sequential(
    torch.nn.Linear(256, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 256)
).cuda()
try:
    torch.empty(6 << 30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError as error:
    print("> caught:", str(error)[:18])


@find_executable_batch_size(starting_batch_size=256)
def train(batch_size):
    for _ in range(3):
        model(torch.randn(batch_size, 512, 256, device="cuda")).square().mean().backward()
    return batch_size


print("~ batch:", train())
