"""mp.spawn, as in the DDP tutorial: which allocator do the workers get?"""

import sys

import torch
import torch.multiprocessing as mp


def worker(rank):
    torch.ones(1 << 20, device="cuda").sum().item()
    on_pagewell = "pagewell" in sys.modules and sys.modules["pagewell"].usage().misses > 0
    sys.stdout.write(f"> worker: {torch.cuda.get_allocator_backend()}\n~ served: {on_pagewell:d}\n")


if __name__ == "__main__":
    print(f"> parent: {torch.cuda.get_allocator_backend()}")
    mp.spawn(worker, nprocs=2)
