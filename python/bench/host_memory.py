"""What `spill`, `offload` and asking a neighbour cost under PyTorch.

Arguments name the scenes to run, in place of all. `programs` runs under a limit. The others fill
the card, so nothing else may use the GPU.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from compare import MODULES, difference, run_torch
from compare import names_in as names_in
from workers import MIB, Worker, call_at_once, call_in_turn

SPILL = {"spill": "32GiB"}


def run_in(module: str, name: str, room: int | None) -> dict[str, Any]:
    """Runs a workload from cold, under a limit of `room` bytes."""
    import pagewell

    run = run_torch(module, name, room)
    return {**run, "spilled": pagewell.usage().peak_bytes_spilled}


def programs(plain: Worker, spilling: Worker) -> None:
    """Each workload with room, without and with `spill`, and then in part of its live peak."""
    print("workload | live MiB | seconds: with room; with spill set; in 0.9; in 0.75 |")
    print("MiB spilled: in 0.9; in 0.75 | largest difference: of a rerun; of a spilled run")
    for module in MODULES:
        for name in call_at_once([plain, spilling], "names_in", module)[0]:
            first, _ = call_at_once([plain, spilling], "run_in", module, name, None)
            [usual], [fits] = call_in_turn([plain, spilling], 1, "run_in", module, name, None)
            rooms = [int(part * usual["live"]) for part in (0.9, 0.75)]
            tight = [spilling.call("run_in", module, name, room) for room in rooms]
            cells = [
                usual["live"] // MIB,
                *(f"{run['seconds']:.2f}" for run in [usual, fits, *tight]),
                *(run["spilled"] // MIB for run in tight),
                f"{difference(first, usual):.1e}",
                f"{max(difference(usual, run) for run in tight):.1e}",
            ]
            print(name, *cells, sep=" | ", flush=True)


def train(lengths: list[int], room: int | None, state: str) -> dict[str, Any]:
    """Fine-tunes a Llama on batches of these lengths. `state` is where the optimizer's lies."""
    import torch
    from pressure_scenes.card import clear, leaving
    from pressure_scenes.fit import llama

    import pagewell

    clear()
    torch.cuda.reset_peak_memory_stats()
    with leaving(room):
        model = llama(12, 8, vocabulary=32_000).train()
        update = (by_hand if state == "by hand" else fused)(list(model.parameters()))
        seconds, losses = [], []
        for step, length in enumerate(lengths):
            tokens, start = torch.randint(32_000, (4, length), device="cuda"), time.perf_counter()
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            with pagewell.label("optimizer"):
                update()
            model.zero_grad()
            losses.append(loss.item())
            seconds.append(time.perf_counter() - start)
            if step == 0 and state == "offloaded":
                pagewell.offload(["optimizer"])
        usage = pagewell.usage()
    figures = {"live": usage.peak_bytes_in_use, "spilled": usage.peak_bytes_spilled}
    return {"seconds": seconds, "results": losses, **figures}


def fused(parameters: list[Any]) -> Callable[[], Any]:
    import torch

    step: Callable[[], Any] = torch.optim.AdamW(parameters, 1e-5, fused=True).step
    return step


def by_hand(parameters: list[Any]) -> Callable[[], None]:
    """AdamW with its state in pinned memory. Copies each way overlap, on streams of their own."""
    import torch
    from torch.optim.adamw import adamw

    state = [torch.zeros(2, *it.shape, dtype=it.dtype, pin_memory=True) for it in parameters]
    counts = [torch.zeros((), device="cuda") for _ in parameters]
    main, inwards, outwards = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    stages = [torch.empty_like(max(state, key=torch.numel), device="cuda") for _ in range(3)]
    emptied = [torch.cuda.Event() for _ in stages]
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-5, "weight_decay": 0.01, "eps": 1e-8}
    options = {"fused": True, "amsgrad": False, "maximize": False, **settings}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def update() -> None:
        inwards.wait_stream(main)
        for at, (weights, saved, count) in enumerate(zip(parameters, state, counts, strict=True)):
            stage = stages[at % 3].flatten()[: saved.numel()].view_as(saved)
            inwards.wait_event(emptied[at % 3])
            with torch.cuda.stream(inwards):
                stage.copy_(saved, non_blocking=True)
            main.wait_stream(inwards)
            adamw([weights], [weights.grad], [stage[0]], [stage[1]], [], [count], **options)
            outwards.wait_stream(main)
            with torch.cuda.stream(outwards):
                saved.copy_(stage, non_blocking=True)
                emptied[at % 3].record()
        main.wait_stream(outwards)

    return update  # type: ignore[no-any-return]


def long_batches(_: Worker, spilling: Worker) -> None:
    """One batch in twenty has a live peak 5% above the room."""
    sizes = random.Random(0)
    lengths = [2048 if step % 20 == 10 else sizes.randrange(1024, 1792, 8) for step in range(60)]
    spilling.call("train", lengths[:11], None, "device")
    free = spilling.call("train", lengths, None, "device")
    tight = spilling.call("train", lengths, int(free["live"] / 1.05), "device")
    print(f"live {free['live'] // MIB} MiB, spilled {tight['spilled'] // MIB} MiB")
    for name, steps in [
        ("all steps", range(1, 60)),
        ("the long ones", [10, 30, 50]),
        ("the others", [step for step in range(1, 60) if step % 20 != 10]),
    ]:
        times = [sum(run["seconds"][step] for step in steps) for run in (free, tight)]
        print(name, *(f"{it:.3f} s" for it in times), f"{times[1] / times[0]:.3f}", sep=" | ")
    print(f"largest difference {difference(free, tight):.1e}", flush=True)


def optimizer(plain: Worker, _: Worker) -> None:
    """Training in 0.8 of its live peak, with the optimizer's state on the host."""
    lengths = [512] * 12
    plain.call("train", lengths[:2], None, "device")
    free = plain.call("train", lengths, None, "device")
    print(f"live {free['live'] // MIB} MiB\nstate | ms a step | MiB offloaded | difference")
    for state in ["device", "offloaded", "by hand"]:
        room = int(0.8 * free["live"])
        run = free if state == "device" else plain.call("train", lengths, room, state)
        ms = 1e3 * statistics.median(run["seconds"][2:])
        cells = [f"{ms:.1f}", run["spilled"] // MIB, f"{difference(free, run):.1e}"]
        print(state, *cells, sep=" | ", flush=True)


def take(room: int | None) -> float:
    """The milliseconds of a request for 40 GiB from an empty cache, which then keeps them."""
    from pressure_scenes.card import GIB, clear, empty, leaving, milliseconds

    clear()
    with leaving(room):
        return milliseconds(lambda: empty(40 * GIB))


def give_back() -> None:
    from pressure_scenes.card import clear

    clear()


def neighbour(plain: Worker, other: Worker) -> None:
    """A request for 40 GiB: with the card free, and when only an idle process has them."""
    free, asked = [], []
    for _ in range(3):
        plain.call("give_back")
        free.append(other.call("take", None))
        time.sleep(0.5)
        asked.append(plain.call("take", 256 * MIB))
    plain.call("give_back")
    medians = [f"{statistics.median(times):.0f}" for times in (free, asked)]
    print("ms for 40 GiB: with the card free; from a neighbour", *medians, sep=" | ", flush=True)


SCENES = {scene.__name__: scene for scene in [long_batches, optimizer, neighbour, programs]}


def main(chosen: list[str]) -> None:
    if unknown := set(chosen) - set(SCENES):
        sys.exit(f"there is no scene {min(unknown)!r}; the scenes are {', '.join(SCENES)}")
    workers = [Worker("pagewell", "host_memory", config) for config in (None, SPILL)]
    for name in chosen or SCENES:
        SCENES[name](*workers)
    for worker in workers:
        worker.process.communicate()


if __name__ == "__main__":
    main(sys.argv[1:])
