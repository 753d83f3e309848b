"""Runs one pass of each program with `spill` set: with room, and in part of its live peak."""

import argparse
import os
import tempfile
from pathlib import Path

from least_room import run_traced
from side_by_side import PROGRAMS, difference, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pagewell", help="the command that runs a program on pagewell")
    command = parser.parse_args().pagewell
    print("| program | live peak MiB | seconds: with room | in 0.9 | in 0.75 | difference |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "spill.toml")
        config.write_text('spill = "32GiB"', encoding="utf-8")
        for program in PROGRAMS:
            right, live = run_traced(command, program)
            env = os.environ | {"PAGEWELL_CONFIG": str(config)}
            rooms = [str(round(part * live)) for part in (4, 0.9, 0.75)]
            runs = [run(command, program, 1, env | {"ROOM_MIB": room}) for room in rooms]
            seconds = " | ".join(f"{one.seconds[0]:.2f}" for one in runs)
            apart = max(difference(right, one) for one in runs)
            print(f"| {program} | {live:,.0f} | {seconds} | {apart:.1g} |", flush=True)


if __name__ == "__main__":
    main()
