"""caching_allocator_alloc, which TensorRT and CuPy glue code uses."""

import torch

torch.cuda.init()
for stream in (None, torch.cuda.Stream()):
    pointer = torch.cuda.caching_allocator_alloc(64 << 20, stream=stream)
    held = torch.cuda.memory_allocated() >> 20
    torch.cuda.caching_allocator_delete(pointer)
    print(f"> {held} MiB, then {torch.cuda.memory_allocated() >> 20}")
torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(0))
print("> zero bytes: fine")
