"""Runs PyTorch's CUDA tensors on pagewell."""

import ctypes
import importlib
import os
import re
import subprocess
import warnings
from pathlib import Path
from typing import Any

from . import _adapter, _captures, _pool
from ._config import Config, configure
from ._errors import PagewellError
from ._native import LIMIT_OF_CUPY, UNLIMITED, api, devices_in_use, manager

__all__ = ["install"]

# The variable that records the warning. Child processes inherit it, and so do not warn again.
_WARNED = "_PAGEWELL_WARNED"

_installed: list[object] = []


def install(config: Config = None) -> None:
    """Makes pagewell PyTorch's CUDA allocator, for good. Call it before anything uses CUDA.

    Running out of memory then raises ``torch.OutOfMemoryError``, with pagewell's explanation.

    The first call compiles a small adapter against the installed PyTorch, and caches it. If that
    cannot be done it warns, and leaves PyTorch's allocator in place. A sleep or a limit then
    raises.
    """
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise PagewellError(f"PyTorch cannot be imported: {error}") from error
    if not _installed:
        _check_replaceable(torch)
    configure(config)
    if not _installed:
        _replace_allocator(torch)
        _installed.append(torch)
    if _pool.unserved and torch.cuda.device_count() > 0 and _pool.usage(0).limit is not None:
        _pool.check_served("the configuration's limit")


def _check_replaceable(torch: Any) -> None:
    if torch.version.cuda is None:
        raise PagewellError("this PyTorch was built without CUDA")
    if torch.cuda.is_initialized():
        raise PagewellError(
            "it is too late to install pagewell: PyTorch has already started CUDA. Call "
            "pagewell.torch.install() earlier, or run the script with `python -m pagewell`"
        )
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise PagewellError(
            f"PyTorch has been given the allocator {backend!r}, and can have only one. Take "
            "`backend:` out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF"
        )


def _replace_allocator(torch: Any) -> None:
    version = f"{torch.__version__} {torch.version.git_version}"
    try:
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _adapter.OLDEST:
            raise PagewellError("it needs {}.{} or later".format(*_adapter.OLDEST))
        library = _adapter.build(
            Path(torch.__file__).parent, version, torch.compiled_with_cxx11_abi()
        )
        ctypes.CDLL(str(library)).pagewell_torch_install()
    except (PagewellError, OSError, subprocess.TimeoutExpired) as error:
        reason = f"pagewell cannot build its adapter for PyTorch {torch.__version__}: {error}"
        _pool.unserved.append(reason)
        if os.environ.get(_WARNED) != reason:
            os.environ[_WARNED] = reason
            warnings.warn(f"{reason}. PyTorch keeps its own allocator", stacklevel=3)
        return
    _captures.note_announcing("torch")
    # CuPy's limit may have capped all reserved memory. Lift it, now that PyTorch shares the pool.
    for device in devices_in_use():
        api.internal_set_limit(manager(device), LIMIT_OF_CUPY, UNLIMITED)
    cuda = torch.cuda
    _pool.device_getters.append(lambda: cuda.current_device() if cuda.is_initialized() else None)
