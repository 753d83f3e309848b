"""Moving memory to the host: all of it for a sleep, or what is chosen by its label."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from ctypes import Array, c_char_p, c_uint64

from ._errors import ConfigError, OutOfMemoryError
from ._interpreter import present_context
from ._native import api, encode
from ._pool import check_served, manager_of


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """Labels the allocations that this thread or asyncio task makes inside the `with` block.

    Other threads and tasks are not affected. `sleep` and `offload` choose allocations by label, and
    errors, snapshots and traces show the label.
    """
    key, context = object(), present_context()
    try:
        api.internal_enter_label(id(key), id(context), encode(name))
        yield
    finally:
        api.internal_leave_label(id(key))


def _array(name: str, labels: Collection[str]) -> tuple[Array[c_char_p], int]:
    if isinstance(labels, str):
        raise ConfigError(f"`{name}` is a list of labels: write [{labels!r}]")
    return (c_char_p * (len(labels) + 1))(*map(encode, labels)), len(labels)


def sleep(device: int | None = None, *, discard: Collection[str] = ()) -> None:
    """Releases the GPU memory behind tensors and arrays. Nothing can be allocated until `wake`.

    Their bytes are kept in pinned host memory, where work can still reach them slowly, unless their
    `label` is in `discard` and they are larger than 1 MiB. Addresses and graphs stay valid.
    ``usage().bytes_reserved`` is then what has stayed on the GPU. No other thread may use the GPU
    while `sleep` or `wake` runs.
    """
    labels = _array("discard", discard)
    check_served("a sleep")
    api.internal_sleep(manager_of(device), *labels)


def _also_pytorchs(error: OutOfMemoryError) -> OutOfMemoryError:
    """The same error, in a class that ``except torch.OutOfMemoryError`` catches too."""
    theirs = getattr(sys.modules.get("torch"), "OutOfMemoryError", None)
    if theirs is None:
        return error
    members = {"__reduce__": lambda self: (OutOfMemoryError, self.args)}
    both: type[OutOfMemoryError] = type("OutOfMemoryError", (OutOfMemoryError, theirs), members)
    return both(*error.args)


def wake(device: int | None = None) -> None:
    """Takes the memory back. After an `OutOfMemoryError` nothing is lost: try it again.

    Where PyTorch is imported, that error is also a ``torch.OutOfMemoryError``.
    """
    try:
        api.wake(manager_of(device))
    except OutOfMemoryError as error:
        raise _also_pytorchs(error) from None


def offload(labels: Collection[str], device: int | None = None) -> int:
    """Moves what was allocated under one of these labels to host memory, and returns its bytes.

    The tensors stay CUDA tensors, and kernels reach them over the bus. That suits what each step
    passes over once, such as the state of a fused optimizer. What shares a frame with other tensors
    stays on the GPU, as does whatever is 1 MiB or less. No other thread may use the GPU meanwhile.
    """
    chosen, moved = _array("labels", labels), c_uint64()
    check_served("an offload")
    api.internal_offload(manager_of(device), *chosen, moved)
    return moved.value


def restore(device: int | None = None) -> int:
    """Brings as much as fits of what has spilled or been offloaded back, and returns its bytes.

    No other thread may use the GPU meanwhile.
    """
    moved = c_uint64()
    api.restore(manager_of(device), moved)
    return moved.value
