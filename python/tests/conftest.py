import os
import subprocess
import sys
import textwrap

import pytest

import pagewell


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, since an allocator can be installed only once."""

    def run(script, *options, env=None, status=0):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        path = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
        done = subprocess.run(
            [sys.executable, *options, "script.py", "--flag", "x"],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path), **(env or {})},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def gpu():
    try:
        pagewell.usage(0)
    except pagewell.PagewellError as error:
        assert "PAGEWELL_REQUIRE_GPU" not in os.environ, error
        pytest.skip("needs an NVIDIA GPU")


TORCH = """
import gc, os, time, pagewell, pytest, torch, warnings
warnings.filterwarnings("error", "pagewell")
pagewell.torch.install()
MIB = 1 << 20
def empty(mib): return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
def full(mib, value): return empty(mib).fill_(value)
def holds(tensor, value): return bool((tensor == value).all())
"""


@pytest.fixture
def on_torch(gpu, python):
    """Runs a script with PyTorch on pagewell."""
    return lambda script, **options: python(TORCH + textwrap.dedent(script), **options)


CUPY = """
import cupy, pagewell, pytest
pagewell.cupy.install()
MIB = 1 << 20
def full(mib, value): return cupy.full(mib * MIB, value, "uint8")
def holds(array, value): return bool((array == value).all())
def new_stream(): return cupy.cuda.Stream(non_blocking=True)
spin = cupy.RawKernel('''extern "C" __global__ void spin() {
    for (long long start = clock64(); clock64() - start < 400000000;) {} }''', "spin")
"""


@pytest.fixture
def on_cupy(gpu, python):
    """Runs a script with CuPy on pagewell."""
    return lambda script, **options: python(CUPY + textwrap.dedent(script), **options)
