"""Sends a CUDA tensor to a child, through a queue or as an argument."""

import sys

import torch
import torch.multiprocessing as mp


def child(source):
    tensor = source if torch.is_tensor(source) else source.get(timeout=60)
    print("> child got", tensor.sum().item())


if __name__ == "__main__":
    context = mp.get_context("spawn")
    tensor = torch.ones(1 << 20, device="cuda")
    source = tensor
    if sys.argv[1] == "queue":
        source = context.Queue()
        source.put(tensor)
    process = context.Process(target=child, args=(source,))
    process.start()
    process.join()
    sys.exit(process.exitcode)
