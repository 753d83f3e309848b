"""torch.profiler with profile_memory=True: are there any GPU memory events?"""

import json

import torch
from torch.profiler import ProfilerActivity, profile

model = torch.nn.Sequential(
    torch.nn.Linear(2048, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 2048)
).cuda()
activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
with profile(
    activities=activities, profile_memory=True, record_shapes=True, with_stack=True
) as run:
    for _ in range(3):
        model(torch.randn(1024, 2048, device="cuda")).sum().backward()
run.export_chrome_trace("trace.json")
with open("trace.json") as file:
    events = json.load(file)["traceEvents"]
memory = [e for e in events if e.get("name") == "[memory]" and e["args"]["Device Type"] == 1]
allocated = sum(max(0, e.self_device_memory_usage) for e in run.key_averages())
print(f"> GPU memory events {len(memory)}, by operators {allocated >> 20} MiB")
