"""The recipe of PyTorch's "Understanding CUDA memory usage"."""

import pickle

import torch

torch.cuda.memory._record_memory_history(max_entries=100000)
torch.nn.Linear(2048, 2048).cuda()(torch.randn(64, 2048, device="cuda")).sum().backward()
torch.cuda.memory._dump_snapshot("snapshot.pickle")
with open("snapshot.pickle", "rb") as file:
    events = pickle.load(file)["device_traces"][0]
print("> allocations:", [event["size"] for event in events if event["action"] == "alloc"])
