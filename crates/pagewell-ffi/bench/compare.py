"""Runs the workloads on pagewell, beside PyTorch's two allocators and CuPy's pool.

Each allocator has a process of its own. The processes take turns, and every run starts with an
empty cache. A first run of each workload loads the kernels, and is not counted.
"""

import gc
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from typing import Any

ALLOCATORS = ["default", "expandable", "pagewell"]
RUNS = 3
MIB = 1 << 20


def run_torch(name: str, cap: float | None) -> dict[str, Any]:
    import torch
    import workloads

    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(1.0 if cap is None else cap / total)
    torch.cuda.reset_peak_memory_stats()
    random.seed(0)
    torch.manual_seed(0)
    start = time.perf_counter()
    results: list[float] = []
    try:
        results.extend(getattr(workloads, name)())
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return {"failed": len(results) + 1}
    torch.cuda.synchronize()
    run = {"seconds": time.perf_counter() - start, "results": results}
    run["live"] = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    run["reserved"] = torch.cuda.max_memory_reserved()
    gc.collect()
    torch.cuda.empty_cache()
    return run


def run_cupy(allocator: str) -> dict[str, Any]:
    import cupy

    import pagewell

    if allocator == "pagewell":
        pagewell.cupy.install()
        pagewell.reset_peaks()
    # What PyTorch still holds in the shared pool is not CuPy's.
    before = pagewell.usage().bytes_in_use if allocator == "pagewell" else 0
    sizes, generator, results = random.Random(0), cupy.random.default_rng(0), []
    for _ in range(200):
        rows = sizes.randint(1000, 200_000)
        points = generator.standard_normal((rows, sizes.randint(64, 512)), dtype=cupy.float32)
        centred = points - points.mean(axis=0)
        distances = cupy.sort(cupy.sqrt((centred * centred).sum(axis=1)))
        results.append(float(distances[rows // 2]) + float(cupy.tanh(centred).max()))
    if allocator == "pagewell":
        return {"results": results, "reserved": pagewell.usage().peak_bytes_reserved - before}
    # CuPy's pool never shrinks by itself, so this is its peak.
    return {"results": results, "reserved": cupy.get_default_memory_pool().total_bytes()}


def serve(allocator: str) -> None:
    """Answers each request on standard input with one line of JSON."""
    if allocator == "expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if allocator == "pagewell":
        import pagewell

        pagewell.torch.install()
    answers, sys.stdout = sys.stdout, sys.stderr
    for name, cap in map(json.loads, sys.stdin):
        run = run_cupy(allocator) if name == "cupy" else run_torch(name, cap)
        print(json.dumps(run), file=answers, flush=True)


class Worker:
    def __init__(self, allocator: str) -> None:
        command = [sys.executable, __file__, "--serve", allocator]
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def send(self, name: str, cap: float | None = None) -> None:
        print(json.dumps([name, cap]), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        return json.loads(self.process.stdout.readline())

    def run(self, name: str, cap: float | None = None) -> Any:
        self.send(name, cap)
        return self.receive()


def difference(a: dict[str, Any], b: dict[str, Any]) -> float:
    pairs = zip(a["results"], b["results"], strict=True)
    return float(max(abs(x - y) / max(abs(x), abs(y), 1e-30) for x, y in pairs))


def compare(names: list[str]) -> None:
    workers = {allocator: Worker(allocator) for allocator in ALLOCATORS}
    print("workload | live MiB | reserved MiB: default, expandable, pagewell | seconds, the same |")
    print("time over the default's | largest difference: default from itself, pagewell from it")
    ratios, live = [], {}
    for name in names:
        for worker in workers.values():
            worker.send(name)
        for worker in workers.values():
            worker.receive()
        turns = [[worker.run(name) for worker in workers.values()] for _ in range(RUNS)]
        default, _, ours = by_allocator = list(zip(*turns, strict=True))
        reserved = [max(run["reserved"] for run in runs) // MIB for runs in by_allocator]
        seconds = [statistics.median(run["seconds"] for run in runs) for runs in by_allocator]
        own = max(difference(a, b) for a in default for b in default)
        between = max(difference(default[0], run) for run in ours)
        live[name] = ours[-1]["live"]
        ratios.append(seconds[2] / seconds[0])
        cells = [name, live[name] // MIB, *reserved, *(f"{each:.3f}" for each in seconds)]
        print(*cells, f"{ratios[-1]:.3f}", f"{own:.1e}", f"{between:.1e}", sep=" | ", flush=True)
        if name == "llama_varlen_train":
            for allocator, worker in workers.items():
                step = worker.run(name, 1.05 * live[name]).get("failed")
                outcome = f"runs out of memory in step {step}" if step else "finishes"
                print(f"  under 1.05 times the live peak, {allocator} {outcome}")
    print(f"time, geometric mean: {math.prod(ratios) ** (1 / len(ratios)):.3f}")

    plain, pooled = (workers[allocator].run("cupy") for allocator in ("default", "pagewell"))
    sizes = f"its pool {plain['reserved'] // MIB} MiB, pagewell {pooled['reserved'] // MIB} MiB"
    print(f"CuPy: {sizes}; largest difference {difference(plain, pooled):.1e}")
    for worker in workers.values():
        worker.process.communicate()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2])
    else:
        trains = ["gpt2_train", "llama_varlen_train", "moe_train", "resnet50_train", "gnn_train"]
        compare(sys.argv[1:] or [*trains, "llama_generate", "bert_serve", "streams_serve"])
