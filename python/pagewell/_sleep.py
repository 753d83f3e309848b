"""Giving a GPU to another program for a while."""

import contextlib
from collections.abc import Collection, Iterator
from ctypes import c_char_p

from ._errors import ConfigError
from ._interpreter import present_context
from ._native import api, encode
from ._pool import check_served, manager_of


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """Labels the allocations that this thread or asyncio task makes inside the `with` block.

    Other threads and tasks are not affected. `sleep` can discard allocations by label, and errors,
    snapshots and traces show the label.
    """
    key, context = object(), present_context()
    try:
        api.internal_enter_label(id(key), id(context), encode(name))
        yield
    finally:
        api.internal_leave_label(id(key))


def sleep(device: int | None = None, *, discard: Collection[str] = ()) -> None:
    """Releases the GPU memory behind tensors and arrays. Nothing may touch them until `wake`.

    Their bytes are kept in pinned host memory, unless their `label` is in `discard` and they are
    larger than 1 MiB. Addresses and graphs stay valid. ``usage().bytes_reserved`` is then what has
    stayed on the GPU.
    """
    if isinstance(discard, str):
        raise ConfigError(f"`discard` is a list of labels: write [{discard!r}]")
    check_served("a sleep")
    labels = [encode(name) for name in discard]
    api.internal_sleep(manager_of(device), (c_char_p * (len(labels) + 1))(*labels), len(labels))


def wake(device: int | None = None) -> None:
    """Takes the memory back. After an `OutOfMemoryError` nothing is lost: try it again."""
    api.wake(manager_of(device))
