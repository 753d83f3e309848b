"""What fits on a card that is really full, and how fast it runs there, beside PyTorch's allocators.

Each allocator has a process of its own, and a second one on the default allocator shows the noise.
They take turns, and each figure is the median of the rounds. Nothing else may use the GPU.
Arguments name the scenes to run, in place of all.
"""

import importlib
import statistics
import sys
from typing import Any

from workers import ALLOCATORS, Worker, call_in_turn

# Each scene has its rounds, and the module, function and arguments that run it.
SCENES: dict[str, tuple[int, str, str, list[Any]]] = {
    "fit_finetune": (1, "fit", "finetune", [6, 1]),
    "fit_finetune_longer": (1, "fit", "finetune", [12, 7]),
    "fit_generate": (1, "fit", "generate", [60]),
    "threads_even": (3, "threads", "serve", ["even", None]),
    "threads_mixed": (3, "threads", "serve", ["mixed", None]),
    "threads_mixed_in_9_gib": (3, "threads", "serve", ["mixed", 9]),
    "checkpoint": (3, "side_streams", "checkpoint", []),
    "offload_in_1150_mib": (3, "side_streams", "offload", [1150]),
    "full_card": (3, "full_card", "first_step", []),
    "hopeless_request": (3, "full_card", "hopeless_request", []),
    "kept_results": (1, "full_card", "kept_results", []),
}


def run(module: str, function: str, arguments: list[Any]) -> dict[str, float]:
    """Runs a scene in a worker, and leaves the card empty for the next."""
    from pressure_scenes.card import clear_for_next_scene

    scene = getattr(importlib.import_module(f"pressure_scenes.{module}"), function)
    figures: dict[str, float] = scene(*arguments)
    clear_for_next_scene()
    return figures


def main(chosen: list[str]) -> None:
    if unknown := set(chosen) - set(SCENES):
        sys.exit(f"there is no scene {min(unknown)!r}; the scenes are {', '.join(SCENES)}")
    workers = [Worker(allocator, "pressure") for allocator in [*ALLOCATORS, "default"]]
    print("scene", "figure", *ALLOCATORS, "default again", sep=" | ")
    for name in chosen or SCENES:
        rounds, *call = SCENES[name]
        by_allocator = call_in_turn(workers, rounds, "run", *call)
        for figure in by_allocator[0][0]:
            medians = [statistics.median(each[figure] for each in runs) for runs in by_allocator]
            print(name, figure, *(f"{median:.1f}" for median in medians), sep=" | ", flush=True)
    for worker in workers:
        worker.process.communicate()


if __name__ == "__main__":
    main(sys.argv[1:])
