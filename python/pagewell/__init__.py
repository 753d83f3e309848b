"""Run PyTorch and CuPy on the pagewell GPU memory manager.

Call ``pagewell.torch.install()`` or ``pagewell.cupy.install()`` before the first allocation, or run
an unchanged script with ``python -m pagewell script.py``. The two libraries share one pool and one
budget on each device.

A ``device`` argument is a CUDA ordinal. ``None`` means the current device of the library that is
installed, and otherwise device 0.
"""

from . import cupy as cupy
from . import torch as torch
from ._check import Finding, check, on_finding
from ._config import Config
from ._errors import ConfigError, OutOfMemoryError, PagewellError
from ._native import version as _version
from ._pool import (
    Usage,
    record_step,
    reset_peaks,
    set_limit,
    set_max_cached,
    snapshot,
    start_recording,
    stop_recording,
    summary,
    trim,
    usage,
)
from ._sleep import label, offload, restore, sleep, wake

__version__: str = _version()

# `torch` and `cupy` are left out, so that a star import does not hide the real modules.
__all__ = [
    "Config",
    "ConfigError",
    "Finding",
    "OutOfMemoryError",
    "PagewellError",
    "Usage",
    "check",
    "label",
    "offload",
    "on_finding",
    "record_step",
    "reset_peaks",
    "restore",
    "set_limit",
    "set_max_cached",
    "sleep",
    "snapshot",
    "start_recording",
    "stop_recording",
    "summary",
    "trim",
    "usage",
    "wake",
]
