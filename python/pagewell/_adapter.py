"""Compiles the adapter against the PyTorch that is installed, and keeps the result."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from ._errors import PagewellError
from ._native import FOLDER, LIBRARY

OLDEST = (2, 10)
SOURCES = FOLDER / "adapter"
_INTERFACE = "include/c10/cuda/CUDACachingAllocator.h"
_COMPILE_SECONDS = 600


def _cuda_headers(site: Path) -> list[Path]:
    """Where CUDA's headers may be, best first. Triton has the `crt/` that NVIDIA's wheel lacks."""
    toolkits = [os.environ.get(name) for name in ("CUDA_HOME", "CONDA_PREFIX")] + [
        "/usr/local/cuda"
    ]
    folders = [
        *sorted(site.glob("nvidia/cu[0-9]*/include")),
        site / "nvidia/cuda_runtime/include",
        site / "triton/backends/nvidia/include",
        *(Path(toolkit, "include") for toolkit in toolkits if toolkit),
    ]
    return [folder for folder in folders if folder.is_dir()]


def _workspace_flags(torch: Path) -> list[str]:
    """The flags for `adapter/workspaces.h`, if this PyTorch exposes cuBLAS's workspaces."""
    for header in sorted(torch.glob("include/ATen/cuda/*.h")):
        text = re.sub(r"//.*", "", header.read_text("utf-8"))
        if found := re.search(r"struct WorkspaceMapWithMutex \{([^{}]*)\};", text):
            return [f"-DWORKSPACE_FIELDS={' '.join(found[1].split())}", "-ltorch_cuda"]
    return []


def command(torch: Path, new_abi: bool) -> list[str]:
    """The compiler's command line for the PyTorch in a folder, without the output path."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if (found := shutil.which(compiler[0])) is None:
        raise PagewellError(f"there is no C++ compiler {compiler[0]!r}; install one, or set CXX")
    methods = set(re.findall(r"virtual [^;{(]*?(\w+)\(", (torch / _INTERFACE).read_text("utf-8")))
    return [
        *(found, *compiler[1:], "-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-s"),
        *("-fvisibility=hidden", "-pthread", f"-D_GLIBCXX_USE_CXX11_ABI={int(new_abi)}"),
        *(f"-DHAS_{method}" for method in sorted(methods)),
        *(f"-I{SOURCES}", f"-isystem{torch / 'include'}"),
        *(f"-isystem{folder}" for folder in _cuda_headers(torch.parent)),
        *(str(SOURCES / "allocator.cpp"), f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda"),
        *_workspace_flags(torch),
        *(f"-L{FOLDER}", f"-l:{LIBRARY.name}", "-Xlinker", "-rpath", "-Xlinker", str(FOLDER)),
    ]


def _cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("PAGEWELL_CACHE") or Path(home, "pagewell"))


def build(torch: Path, version: str, new_abi: bool) -> Path:
    """The compiled adapter. Of the processes that start at once, one compiles and the rest wait."""
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    key = hashlib.sha256(repr((version, new_abi, str(LIBRARY), sources)).encode()).hexdigest()
    folder = _cache() / key[:24]
    library = folder / "adapter.so"
    if not library.exists():
        arguments = command(torch, new_abi)
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(arguments, library)
    return library


def _compile(arguments: list[str], library: Path) -> None:
    log, partial = library.with_name("failure.log"), library.with_name(f"{os.urandom(8).hex()}.so")
    line = os.fsencode(shlex.join(arguments) + "\n")
    # Skip a command that has failed before: it would take as long, and fail again.
    if not (log.exists() and log.read_bytes().startswith(line)):
        done = subprocess.run(
            [*arguments, "-o", partial],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_COMPILE_SECONDS,
        )
        if done.returncode == 0:
            partial.replace(library)
            return
        log.write_bytes(line + done.stdout)
    raise PagewellError(f"the compiler failed; {log} says why, and deleting it lets it try again")
