"""Times the sending of 300 tensors to another process, beside PyTorch's two allocators."""

import base64
import pickle
import statistics
import time
from multiprocessing.reduction import ForkingPickler
from typing import Any

from workers import ALLOCATORS, MIB, Worker, call_at_once

COUNT, SIZE, ROUNDS = 300, 8 * MIB, 3
kept: list[Any] = []


def start() -> None:
    import torch
    import torch.multiprocessing

    torch.ones(1, device="cuda").item()


def send() -> tuple[float, str]:
    import torch

    tensors = [
        torch.full((SIZE // 4,), at, device="cuda", dtype=torch.int32) for at in range(COUNT)
    ]
    kept.extend(tensors)
    torch.cuda.synchronize()
    began = time.perf_counter()
    message = ForkingPickler.dumps(tensors)
    return time.perf_counter() - began, base64.b64encode(message).decode()


def receive(message: str) -> float:
    began = time.perf_counter()
    tensors = pickle.loads(base64.b64decode(message))
    seconds = time.perf_counter() - began
    if [tensor[-1].item() for tensor in tensors] != list(range(COUNT)):
        raise RuntimeError("the tensors have arrived with other values")
    return seconds


def main() -> None:
    pairs = [[Worker(allocator, "sending") for _ in range(2)] for allocator in ALLOCATORS]
    call_at_once([worker for pair in pairs for worker in pair], "start")
    print("allocator | ms: to send | to receive")
    for allocator, (sender, receiver) in zip(ALLOCATORS, pairs, strict=True):
        sent = [sender.call("send") for _ in range(ROUNDS)]
        times = [(seconds, receiver.call("receive", message)) for seconds, message in sent]
        medians = (f"{1e3 * statistics.median(each):.0f}" for each in zip(*times, strict=True))
        print(allocator, *medians, sep=" | ", flush=True)
        for worker in (receiver, sender):
            worker.process.communicate()


if __name__ == "__main__":
    main()
