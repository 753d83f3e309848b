"""Random programs give the same bytes on pagewell as on their library's own allocator, and finish.

`PAGEWELL_PROGRAMS` is the number of seeds for each library, and `PAGEWELL_SEED` the first.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "random_programs" / "run.py"
FIRST = int(os.environ.get("PAGEWELL_SEED", 0))
COUNT = int(os.environ.get("PAGEWELL_PROGRAMS", 100))


def outcomes(launcher, library, count, env):
    command = [sys.executable, *launcher, SCRIPT, library, str(FIRST), str(count)]
    done = subprocess.run(
        command, env={**os.environ, **env}, capture_output=True, text=True, timeout=60 + count
    )
    assert done.returncode == 0, done.stdout[-200:] + done.stderr
    return dict(line.split(" ", 1) for line in done.stdout.splitlines())


@pytest.mark.parametrize("context_events", ["1", "0"])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_random_programs_agree(gpu, library, context_events):
    count = COUNT if context_events == "1" else COUNT // 4
    env = {"PAGEWELL_CONTEXT_EVENTS": context_events, "PYTHONWARNINGS": "error:pagewell"}
    with ThreadPoolExecutor() as both:
        own, ours = both.map(lambda it: outcomes(it, library, count, env), ([], ["-m", "pagewell"]))
    assert "deadlock" not in own.values(), "the generator has made a program that is not correct"
    # A limit may be too tight for the library's own allocator.
    fitting = {seed: digest for seed, digest in own.items() if digest != "out of memory"}
    differing = {seed: ours[seed] for seed, digest in fitting.items() if ours[seed] != digest}
    print(f"{library}: {len(fitting) - len(differing)} of {len(fitting)} programs agree")
    assert not differing and len(fitting) > count * 0.8
