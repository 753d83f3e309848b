"""Runs whole workloads from cold on pagewell, beside PyTorch's two allocators and CuPy's pool.

Each allocator has a process of its own, and a second one on the default allocator shows the noise.
The processes take turns, and every run starts with an empty cache. A first run of each workload
loads the kernels, and is not counted. Arguments name the workloads to run, in place of all.
"""

import gc
import random
import statistics
import sys
import time
from typing import Any

from workers import ALLOCATORS, MIB, Worker, call_at_once, call_in_turn

RUNS = 3
MODULES = ["workloads", "other_workloads"]


def names_in(module: str) -> list[str]:
    return [workload.__name__ for workload in __import__(module).ALL]


def run_torch(module: str, name: str, cap: float | None = None) -> dict[str, Any]:
    import torch

    workload = getattr(__import__(module), name)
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
        results.extend(workload())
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


def run_cupy(pooled: bool) -> dict[str, Any]:
    import cupy

    import pagewell

    if pooled:
        pagewell.cupy.install()
        pagewell.reset_peaks()
    # What PyTorch still holds in the shared pool is not CuPy's.
    before = pagewell.usage().bytes_in_use if pooled else 0
    sizes, generator, results = random.Random(0), cupy.random.default_rng(0), []
    for _ in range(200):
        rows = sizes.randint(1000, 200_000)
        points = generator.standard_normal((rows, sizes.randint(64, 512)), dtype=cupy.float32)
        centred = points - points.mean(axis=0)
        distances = cupy.sort(cupy.sqrt((centred * centred).sum(axis=1)))
        results.append(float(distances[rows // 2]) + float(cupy.tanh(centred).max()))
    if pooled:
        return {"results": results, "reserved": pagewell.usage().peak_bytes_reserved - before}
    # CuPy's pool never shrinks by itself, so this is its peak.
    return {"results": results, "reserved": cupy.get_default_memory_pool().total_bytes()}


def difference(a: dict[str, Any], b: dict[str, Any]) -> float:
    pairs = zip(a["results"], b["results"], strict=True)
    return float(max(abs(x - y) / max(abs(x), abs(y), 1e-30) for x, y in pairs))


def compare(workers: list[Worker], module: str, name: str) -> list[float]:
    """Prints a workload's row, and returns each allocator's time over the default's."""
    call_at_once(workers, "run_torch", module, name)
    default, _, ours, _ = by_allocator = call_in_turn(workers, RUNS, "run_torch", module, name)
    reserved = [max(run["reserved"] for run in runs) // MIB for runs in by_allocator]
    seconds = [statistics.median(run["seconds"] for run in runs) for runs in by_allocator]
    ratios = [each / seconds[0] for each in seconds]
    own = max(difference(a, b) for a in default for b in default)
    between = max(difference(default[0], run) for run in ours)
    live = ours[-1]["live"]
    cells = [name, live // MIB, *reserved[:3], *(f"{each:.3f}" for each in seconds)]
    print(*cells, f"{ratios[2]:.3f}", f"{own:.1e}", f"{between:.1e}", sep=" | ", flush=True)
    if name == "llama_varlen_train":
        runs = call_at_once(workers[:3], "run_torch", module, name, 1.05 * live)
        for allocator, run in zip(ALLOCATORS, runs, strict=True):
            outcome = (
                f"runs out of memory in step {run['failed']}" if "failed" in run else "finishes"
            )
            print(f"  under 1.05 times the live peak, {allocator} {outcome}")
    return ratios


def main(chosen: list[str]) -> None:
    workers = [Worker(allocator, "compare") for allocator in [*ALLOCATORS, "default"]]
    print("workload | live MiB | reserved MiB: default, expandable, pagewell |")
    print("seconds: the same, and the default again |")
    print("time over the default's | largest difference: default from itself, pagewell from it")
    for module in MODULES:
        names = [
            it for it in call_at_once(workers, "names_in", module)[0] if it in (chosen or [it])
        ]
        if ratios := [compare(workers, module, name) for name in names]:
            _, *means = map(statistics.geometric_mean, zip(*ratios, strict=True))
            named = zip(["expandable", "pagewell", "default again"], means, strict=True)
            print("time, geometric mean:", ", ".join(f"{name} {mean:.3f}" for name, mean in named))
    if not chosen:
        plain, pooled = workers[0].call("run_cupy", False), workers[2].call("run_cupy", True)
        sizes = f"its pool {plain['reserved'] // MIB} MiB, pagewell {pooled['reserved'] // MIB} MiB"
        print(f"CuPy: {sizes}; largest difference {difference(plain, pooled):.1e}")
    for worker in workers:
        worker.process.communicate()


if __name__ == "__main__":
    main(sys.argv[1:])
