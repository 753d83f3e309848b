"""Runs a framework's programs on its own allocator and on pagewell, and prints a table."""

import argparse
import json
import shlex
import shutil
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = ["transformer", "convolution", "generation"]
# Each program has a folder here for cubecl's caches. Without them, every run compiles for minutes.
CACHES = Path(__file__).parents[3] / "target/burn/caches"
CUBECL = '[environment]\npath = "local"\n[compilation]\ncache = true\n'


@dataclass
class Run:
    results: list[float]
    peak_bytes: int
    seconds: list[float]


def run(command: str, program: str, divisor: int, env: dict[str, str] | None = None) -> Run:
    first, *rest = shlex.split(command)
    words = [str(Path(shutil.which(first) or first).absolute()), *rest, program, str(divisor)]
    (CACHES / program).mkdir(parents=True, exist_ok=True)
    (CACHES / program / "cubecl.toml").write_text(CUBECL, encoding="utf-8")
    done = subprocess.run(words, stdout=subprocess.PIPE, cwd=CACHES / program, env=env, check=True)
    return Run(**json.loads(done.stdout))


def difference(first: Run, second: Run) -> float:
    """The largest difference in a result, relative to the first."""
    return max(abs(b / a - 1) for a, b in zip(first.results, second.results, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the command that runs a program on its own allocator")
    parser.add_argument("pagewell", help="the same, on pagewell")
    parser.add_argument("--divisor", type=int, default=1, help="divides the sizes")
    parser.add_argument("--also", action="append", default=[], help="one more program to run")
    args = parser.parse_args()

    def fill_caches(program: str) -> None:
        for command in [args.baseline, args.pagewell]:
            run(command, program, args.divisor)

    # Autotuning and compiling keep one core busy for each program, so these runs go side by side.
    with ThreadPoolExecutor() as threads:
        list(threads.map(fill_caches, PROGRAMS + args.also))
    print(
        "| program | baseline MiB | pagewell MiB | ratio | baseline ms | pagewell ms | ratio "
        "| difference |\n|---|---|---|---|---|---|---|---|"
    )
    for program in PROGRAMS + args.also:
        # This order cancels a drift in the machine's speed.
        commands = [args.baseline, args.pagewell, args.pagewell, args.baseline]
        first, *ours, last = (run(command, program, args.divisor) for command in commands)
        both = [[first, last], ours]
        mib = [max(one.peak_bytes for one in runs) / 2**20 for runs in both]
        ms = [1e3 * statistics.median(s for one in runs for s in one.seconds) for runs in both]
        apart = max(difference(first, one) for one in ours)
        print(
            f"| {program} | {mib[0]:,.0f} | {mib[1]:,.0f} | {mib[1] / mib[0]:.2f} "
            f"| {ms[0]:,.0f} | {ms[1]:,.0f} | {ms[1] / ms[0]:.3f} "
            f"| {difference(first, last):.1g} / {apart:.1g} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
