"""Finds the least room in which each of burn's programs finishes on CUDA, and its live peak.

Run `side_by_side.py` first, so that burn's autotuning is done.
"""

import argparse
import csv
import os
import subprocess
import tempfile
from pathlib import Path

from side_by_side import PROGRAMS, Run, run

PRECISION = 1.02


def live_peak(trace: Path) -> int:
    sizes: dict[str, int] = {}
    live = peak = 0
    with trace.open(encoding="utf-8") as lines:
        for row in csv.DictReader(line for line in lines if not line.startswith("#")):
            if row["op"] == "alloc":
                live += sizes.setdefault(row["id"], int(row["bytes"]))
                peak = max(live, peak)
            elif row["op"] == "free":
                live -= sizes.pop(row["id"])
    return peak


def run_traced(command: str, program: str) -> tuple[Run, float]:
    """One pass on pagewell, and its live peak in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        traced = run(command, program, 1, os.environ | {"PAGEWELL_RECORD": str(trace)})
        return traced, live_peak(trace) / 2**20


def least_room(command: str, program: str, right: Run, too_little: float, enough: float) -> float:
    """Bisects, in MiB. A run that ends with other results has not finished."""
    while enough > too_little * PRECISION:
        room = (too_little * enough) ** 0.5
        try:
            tried = run(command, program, 1, os.environ | {"ROOM_MIB": str(round(room))})
            finishes = tried.results == right.results
        except (subprocess.CalledProcessError, ValueError):
            finishes = False
        too_little, enough = (too_little, room) if finishes else (room, enough)
    return enough


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the command that runs a program on cubecl's pools")
    parser.add_argument("pagewell", help="the same, on pagewell")
    parser.add_argument("programs", nargs="*", default=[*PROGRAMS, "server"])
    args = parser.parse_args()
    print("| program | live peak MiB | pagewell holds | least room: baseline | pagewell |")
    print("|---|---|---|---|---|")
    for program in args.programs:
        ours, live = run_traced(args.pagewell, program)
        rooms = []
        for command, right in [
            (args.baseline, run(args.baseline, program, 1)),
            (args.pagewell, ours),
        ]:
            enough = right.peak_bytes / 2**20 * PRECISION
            rooms.append(least_room(command, program, right, live / PRECISION, enough))
        print(
            f"| {program} | {live:,.0f} | {ours.peak_bytes / 2**20:,.0f} "
            f"| {rooms[0]:,.0f} | {rooms[1]:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
