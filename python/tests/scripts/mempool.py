"""torch.cuda.MemPool: are its tensors kept apart from the rest?"""

import torch

torch.ones(1, device="cuda")
pool = torch.cuda.MemPool()
print("> made a pool")
with torch.cuda.use_mem_pool(pool):
    inside = torch.ones(1 << 22, device="cuda")
address = inside.data_ptr()
print("> sum", inside.sum().item())
del inside
outside = torch.ones(1 << 22, device="cuda")
print("> a tensor outside the pool reused its memory:", outside.data_ptr() == address)
print("> use count", pool.use_count())
print("> segments", len(pool.snapshot()))
