"""Ordinary scripts, none of which imports pagewell, report what they do on PyTorch's allocator.

A script prints its results after "> ", and figures that depend on the allocator as "~ name: value".
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

# The slowest come first.
CASES = [
    "generate static",
    *(f"compile {mode}" for mode in ["max-autotune", "reduce-overhead", "default"]),
    *["compile max-autotune-no-cudagraphs", "trainer", "imagenet benchmark", "imagenet plain"],
    *["lightning_fit monitor", "lightning_fit tuner", "generate static-eager"],
    *["distributed fsdp2", "distributed ddp", "ipc queue", "ipc args", "dlpack", "oom_retry"],
    *["graph_pool 8", "graph_pool 32", "graph_train", "prefetch", "profiler", "spawn"],
    *["memory_api", "snapshot", "mempool", "raw_alloc", "fork", "exits", "alignment"],
]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "2",
    "PYTHONWARNINGS": "error:pagewell",
}
FRACTION = re.compile(r"\d+\.\d+")


def run(case, launcher, folder):
    script, *arguments = case.split()
    done = subprocess.run(
        [sys.executable, *launcher, Path(__file__).parent / "scripts" / f"{script}.py", *arguments],
        cwd=folder,
        env={**os.environ, **ENVIRONMENT, "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    figures = {name: int(value) for name, value in re.findall(r"(?m)^~ (.*): (.*)", done.stdout)}
    return "\n".join(re.findall(r"(?m)^> .*", done.stdout)), figures


@pytest.fixture(scope="module")
def runs(gpu, request, tmp_path_factory):
    """Starts the chosen cases side by side, each on PyTorch's allocator and on pagewell."""
    chosen = [
        it.callspec.params["case"] for it in request.session.items if it.module is request.module
    ]
    with ThreadPoolExecutor(min(os.cpu_count(), 14)) as pool:
        yield {
            case: [
                pool.submit(run, case, launcher, tmp_path_factory.mktemp("script"))
                for launcher in ([], ["-m", "pagewell"])
            ]
            for case in chosen
        }


@pytest.mark.parametrize("case", CASES)
def test_a_script_reports_what_it_does_on_pytorchs_allocator(runs, case):
    (expected, theirs), (results, ours) = (it.result() for it in runs[case])
    print(case, theirs, ours)
    assert (expected or theirs) and theirs.keys() == ours.keys()
    # Kernels that are chosen by their timing, or that add in any order, change the last digits.
    assert FRACTION.sub("", results) == FRACTION.sub("", expected)
    numbers = [[float(it) for it in FRACTION.findall(text)] for text in (results, expected)]
    assert numbers[0] == pytest.approx(numbers[1], rel=0.02)
    assert ours.get("graphs", 0) <= 1.1 * theirs.get("graphs", 0)
    assert ours.get("batch", 0) >= theirs.get("batch", 0)
    assert ours.get("served", 1) == 1
