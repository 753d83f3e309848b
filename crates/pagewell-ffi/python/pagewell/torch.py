"""Runs PyTorch's CUDA tensors on pagewell."""

import ctypes
import importlib
import os
import subprocess
import warnings
from pathlib import Path
from typing import Any

from . import _adapter, _pluggable, _pool
from ._config import Config, configure
from ._errors import PagewellError

__all__ = ["install"]

_SWITCH = "PAGEWELL_TORCH_ADAPTER"
_installed: list[object] = []


def install(config: Config = None) -> None:
    """Makes pagewell PyTorch's CUDA allocator, for good. Call it before anything uses CUDA.

    Running out of memory then raises ``torch.OutOfMemoryError``, with pagewell's explanation.

    The first call compiles a small adapter against the installed PyTorch, and caches it. If that
    cannot be done it warns, and goes on without the features that need the adapter.
    """
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise PagewellError(f"PyTorch cannot be imported: {error}") from error
    if _installed:
        configure(config)
        return
    if torch.version.cuda is None:
        raise PagewellError("this PyTorch was built without CUDA")
    if torch.cuda.is_initialized():
        raise PagewellError(
            "it is too late to install pagewell: PyTorch has already started CUDA. Call "
            "pagewell.torch.install() earlier, or run the script with `python -m pagewell`"
        )
    configure(config)

    if os.environ.get(_SWITCH) == "0" or not _install_adapter(torch):
        _pluggable.install(torch)
    _installed.append(torch)
    cuda = torch.cuda
    _pool.device_getters.append(lambda: cuda.current_device() if cuda.is_initialized() else None)


def _install_adapter(torch: Any) -> bool:
    version = f"{torch.__version__} {torch.version.git_version}"
    try:
        library = _adapter.build(
            Path(torch.__file__).parent, version, torch.compiled_with_cxx11_abi()
        )
        ctypes.CDLL(str(library)).pagewell_torch_install()
    except (PagewellError, OSError, subprocess.TimeoutExpired) as error:
        # Children need not try, or say it, again.
        os.environ[_SWITCH] = "0"
        warnings.warn(
            f"pagewell cannot build its adapter for PyTorch {torch.__version__}: {error}. Without "
            "it, cudnn.benchmark, the CUDA graphs of torch.compile, MemPool, memory snapshots and "
            f"sharing tensors between processes raise. {_SWITCH}=0 silences this",
            stacklevel=3,
        )
        return False
    return True
