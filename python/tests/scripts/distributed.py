"""FSDP2 or DDP with one rank of NCCL, and a file for the rendezvous."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

torch.cuda.set_device(0)
dist.init_process_group(
    "nccl", f"file://{os.getcwd()}/store", rank=0, world_size=1, device_id=torch.device("cuda:0")
)
torch.manual_seed(0)
model = nn.Sequential(
    *(nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True) for _ in range(6))
).cuda()
if sys.argv[1] == "fsdp2":
    for module in (*model, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
else:
    model = nn.parallel.DistributedDataParallel(model, device_ids=[0])
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for step in range(20):
    x = torch.randn(8, 256 + 64 * (step % 5), 768, device="cuda")
    loss = (model(x).float() - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
loss = loss.detach()
dist.all_reduce(loss)
print(f"> loss {loss.item():.5f}")
print(f"~ peak: {torch.cuda.max_memory_reserved() >> 20}")
dist.destroy_process_group()
