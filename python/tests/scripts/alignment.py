"""data_ptr() % 512 of small tensors, which is always 0 on PyTorch's own allocator."""

from collections import Counter

import torch

tensors = [
    torch.empty(size, dtype=torch.uint8, device="cuda")
    for size in [*range(1, 3000, 7), *range(1 << 20, 9 << 20, 333333)]
]
print(
    "> % 512:",
    dict(Counter(t.data_ptr() % 512 for t in tensors)),
    "backend",
    torch.cuda.get_allocator_backend(),
)
