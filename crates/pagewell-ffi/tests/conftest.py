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
ADAPTER = os.environ["PAGEWELL_TORCH_ADAPTER"] == "1"
MIB = 1 << 20
def empty(mib): return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
def full(mib, value): return empty(mib).fill_(value)
def holds(tensor, value): return bool((tensor == value).all())
"""


@pytest.fixture
def adapter():
    return "1"


@pytest.fixture
def on_torch(gpu, python, adapter):
    """Runs a script with PyTorch on pagewell."""
    env = {"PAGEWELL_TORCH_ADAPTER": adapter}
    return lambda script: python(TORCH + textwrap.dedent(script), env=env)
