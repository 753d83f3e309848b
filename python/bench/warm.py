"""Times PyTorch with a warm cache, and its start, on pagewell beside PyTorch's two allocators.

The speed of a processor wanders by more than the allocators differ. So their processes share two
cores, take turns at short pieces of the same work, and are compared by their totals. A second
process on the default allocator shows the noise that is left. Arguments name the loops to run, in
place of all.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from workers import ALLOCATORS, MIB, Worker, call_at_once, call_in_turn

# For each loop, its turns that are not timed, and those that are.
TURNS = {
    "empty_small": (20, 200),
    "empty_large": (20, 200),
    "tiny_add": (20, 200),
    "tiny_model": (20, 200),
    "decoding": (6, 12),
    "varying_lengths": (40, 60),
    "emptied_cache": (3, 40),
}
STARTS = 5
running: list[Iterator[int]] = []


def begin(name: str, turns: int) -> None:
    import loops
    import torch

    running.clear()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    running.append(getattr(loops, name)())
    for _ in range(turns):
        take_turn()


def take_turn() -> tuple[float, int]:
    """The seconds that the loop's next piece takes, and its number of steps."""
    import torch

    start = time.perf_counter()
    steps = next(running[0])
    torch.cuda.synchronize()
    return time.perf_counter() - start, steps


def peak_reserved() -> int:
    import torch

    return int(torch.cuda.max_memory_reserved())


def time_loops(names: list[str]) -> None:
    workers = [Worker(allocator, "warm") for allocator in [*ALLOCATORS, "default"]]
    cores = sorted(os.sched_getaffinity(0))[-2:]
    print("loop | the default's us a step | time over it: expandable, pagewell, default again |")
    print("reserved MiB: default, expandable, pagewell")
    for name in names:
        call_at_once(workers, "begin", name, TURNS[name][0])
        for worker in workers:
            for thread in os.listdir(f"/proc/{worker.process.pid}/task"):
                os.sched_setaffinity(int(thread), cores)
        turns = call_in_turn(workers, TURNS[name][1], "take_turn")
        default, *others = (sum(seconds for seconds, _ in each) for each in turns)
        step = f"{default / sum(steps for _, steps in turns[0]) * 1e6:.2f}"
        reserved = [each // MIB for each in call_at_once(workers[:3], "peak_reserved")]
        print(name, step, *(f"{each / default:.3f}" for each in others), *reserved, sep=" | ")
    for worker in workers:
        worker.process.communicate()


def time_start() -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print("import torch; torch.ones(1, device='cuda').item()", file=script, flush=True)

        def seconds(*launcher: str) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, *launcher, script.name], check=True)
            return time.perf_counter() - start

        runs = [(seconds(), seconds("-m", "pagewell")) for _ in range(STARTS)]
    default, ours = map(statistics.median, zip(*runs, strict=True))
    print(
        f"a script that makes one tensor: {default:.2f} s; on pagewell {ours / default:.3f} times"
    )


if __name__ == "__main__":
    time_loops(sys.argv[1:] or list(TURNS))
    if not sys.argv[1:]:
        time_start()
