"""Giving a GPU to another program for a while."""

import contextlib
import ctypes
from collections.abc import Collection, Iterator

from ._errors import ConfigError
from ._native import KEEP, api, encode, swap_label
from ._pool import manager_of


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """Names what this thread allocates meanwhile, for `sleep`, errors, snapshots and traces."""
    text = ctypes.create_string_buffer(encode(name))
    before = swap_label(text)
    try:
        yield
    finally:
        swap_label(before)


def sleep(device: int | None = None, *, discard: Collection[str] = ()) -> None:
    """Releases the GPU memory behind tensors and arrays. Nothing may touch them until `wake`.

    Their bytes are kept in pinned host memory, unless their `label` is in `discard`. Addresses and
    graphs stay valid. ``usage().bytes_reserved`` is then what has stayed on the GPU.
    """
    if isinstance(discard, str):
        raise ConfigError(f"`discard` is a list of labels: write [{discard!r}]")
    labels = {encode(name) for name in discard}
    api.sleep(manager_of(device), KEEP(lambda _user, _persistent, name: name not in labels), None)


def wake(device: int | None = None) -> None:
    """Takes the memory back. After an `OutOfMemoryError` nothing is lost: try it again."""
    api.wake(manager_of(device))
