"""Trains with DistributedDataParallel on pagewell. Each process has pools of its own.

torchrun --standalone --nproc-per-node 1 ddp.py nccl
torchrun --standalone --nproc-per-node 2 ddp.py gloo
"""

import os
import sys

import torch
import torch.distributed as dist

import pagewell


def main(backend: str) -> None:
    pagewell.torch.install()
    device = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(device)
    dist.init_process_group(backend)
    rank = dist.get_rank()

    torch.manual_seed(0)
    teacher = torch.randn(256, 8, device="cuda") / 16
    layers = [torch.nn.Linear(256, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 8)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    torch.manual_seed(1 + rank)
    losses = []
    for step in range(100):
        batch = torch.randn(512 + step * 997 % 4096, 256, device="cuda")
        loss = torch.nn.functional.mse_loss(model(batch), batch @ teacher)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    of_first_rank = weights.clone()
    dist.broadcast(of_first_rank, 0)
    dist.destroy_process_group()
    reserved = pagewell.usage().peak_bytes_reserved >> 20
    print(f"{backend} rank {rank}: loss {losses[0]:.4f} to {losses[-1]:.4f}, in {reserved} MiB")
    if not torch.equal(weights, of_first_rank) or losses[-1] > losses[0] / 4:
        sys.exit("the ranks disagree, or the loss did not fall")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "nccl")
