import os
import subprocess
import sys
import textwrap
from pathlib import Path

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


SETUP = """
import ctypes, os, socket, threading, pagewell, pytest
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint64, c_void_p
from c_library import MIB, Failed, Manager
"""
MOCK = """
driver = ctypes.CDLL("libcuda.so.1")
def variable(name, type=c_int32): return type.in_dll(driver, "mock_" + name)
def new_stream():
    stream = c_void_p()
    driver.cuStreamCreate(byref(stream), 1)
    return stream
"""


@pytest.fixture
def run(python):
    return lambda script, **options: python(SETUP + textwrap.dedent(script), **options)


@pytest.fixture
def on_mock(run, tmp_path):
    source = Path(__file__).parents[2] / "crates/pagewell-candle/tests/mock_driver.c"
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, source, "-o", tmp_path / "libcuda.so.1"], check=True)
    # cudarc looks for this name first, and would find a real driver.
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    return lambda script: run(MOCK + textwrap.dedent(script), env=env)
