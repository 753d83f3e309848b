"""Usage, limits, trimming and recording for the shared pool of a device."""

import atexit
import contextlib
import dataclasses
import json
import os
from collections.abc import Callable
from ctypes import c_uint64, c_void_p, sizeof
from typing import Any

from ._errors import ConfigError, PagewellError
from ._native import UNLIMITED, api, devices_in_use, encode, manager, read_text

device_getters: list[Callable[[], int | None]] = []
"""Each installed library's current device, if it has one yet."""

unserved: list[str] = []
"""Why PyTorch was left on its own allocator, if it was."""


def check_served(what: str) -> None:
    if unserved:
        raise PagewellError(f"{what} would not reach PyTorch's tensors: {unserved[0]}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Usage:
    """The counters of one device. Later releases may add fields."""

    number_allocs: int
    bytes_in_use: int
    bytes_padding: int
    bytes_reserved: int
    bytes_cached: int
    bytes_pending: int
    peak_number_allocs: int
    peak_bytes_in_use: int
    peak_bytes_reserved: int
    hits: int
    misses: int
    limit: int | None
    capacity: int
    bytes_asleep: int = 0
    bytes_spilled: int = 0
    peak_bytes_spilled: int = 0


def manager_of(device: int | None) -> c_void_p:
    if device is None:
        current = (getter() for getter in device_getters)
        device = next((found for found in current if found is not None), 0)
    return manager(device)


def usage(device: int | None = None) -> Usage:
    """Reads the counters."""
    # The fields are those of `pagewell_usage`, in its order.
    names = [field.name for field in dataclasses.fields(Usage)]
    numbers = (c_uint64 * len(names))()
    api.get_usage(manager_of(device), numbers, sizeof(numbers))
    values: list[Any] = [None if number == UNLIMITED else number for number in numbers]
    return Usage(**dict(zip(names, values, strict=True)))


def summary(device: int | None = None) -> str:
    """The counters of each pool, as a table."""
    return read_text(api.summary, manager_of(device))


def snapshot(device: int | None = None) -> dict[str, Any]:
    """Every pool, page and allocation. Saved as JSON, it can be opened by ``pagewell report``."""
    return dict(json.loads(read_text(api.snapshot_json, manager_of(device))))


def reset_peaks(device: int | None = None) -> None:
    """Resets every peak to its counter's current value."""
    api.reset_peaks(manager_of(device))


def trim(device: int | None = None) -> None:
    """Releases all that can be released, waiting for the GPU where it must."""
    api.trim(manager_of(device))


def _bytes(size: int | str | None, device: int | None) -> int:
    if size is None:
        return UNLIMITED
    text = str(size).strip()
    if not text.endswith("%"):
        parsed = c_uint64()
        api.parse_size(encode(text), parsed)
        return parsed.value
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text[:-1])) <= 100:
            return int(usage(device).capacity * percent / 100)
    raise ConfigError(f"{text!r} is not a percentage from 0% to 100%")


def set_limit(limit: int | str | None, device: int | None = None) -> None:
    """Caps reserved memory: bytes, text such as ``"6GiB"`` or ``"80%"``, or ``None`` for no cap.

    PyTorch's memory fraction and CuPy's limit are kept apart from this, and the tightest holds.
    """
    if limit is not None:
        check_served("a limit")
    size = _bytes(limit, device)
    api.set_limit(manager_of(device), size)


def set_max_cached(cap: int | str | None, device: int | None = None) -> None:
    """Caps wholly free pages. The values are those of `set_limit`."""
    size = _bytes(cap, device)
    api.set_max_cached(manager_of(device), size)


def start_recording(path: str | os.PathLike[str], device: int | None = None) -> None:
    """Records a CSV trace to `path`, replacing any file there. Live allocations come first."""
    api.start_recording(manager_of(device), encode(os.fspath(path)))


def record_step(device: int | None = None) -> None:
    """Notes in the recording that a step has ended, and that all GPU work so far is complete."""
    api.record_step(manager_of(device))


def stop_recording(device: int | None = None) -> None:
    """Ends the recording. It raises if the recording was cut short."""
    api.stop_recording(manager_of(device))


@atexit.register
def _finish_recordings(owner: int = os.getpid()) -> None:
    """The library does this at exit too, but after Ctrl-C Python ends before that can run."""
    # A forked child must not write its copy of the parent's rows.
    for device in devices_in_use() if os.getpid() == owner else []:
        # The library has already warned of a recording that was cut short.
        with contextlib.suppress(PagewellError):
            stop_recording(device)
