"""Has PyTorch and CuPy use pagewell once they are imported, here and in spawned children."""

import multiprocessing.spawn
from collections.abc import Callable
from typing import Any

from . import cupy, torch
from ._config import Source, apply
from ._errors import PagewellError
from ._imports import after_import


def _install_at_import(name: str, install: Callable[[], None]) -> None:
    """Defers `install` until the script imports the library, which the script may set up first."""

    def install_or_exit(_module: object) -> None:
        try:
            install()
        except PagewellError as error:
            raise SystemExit(f"pagewell: cannot serve {name}: {error}") from error

    after_import(name, install_or_exit)


class _ServeChild:
    """Unpickling it calls `serve`."""

    def __init__(self, source: Source | None) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return serve, (self._source,)


def serve(source: Source | None) -> None:
    source = apply(source)
    _install_at_import("torch", torch.install)
    _install_at_import("cupy", cupy.install)

    # A child unpickles this first, before it imports the script.
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_with_pagewell(name: str) -> dict[str, Any]:
        return {**prepare(name), "pagewell": _ServeChild(source)}

    multiprocessing.spawn.get_preparation_data = prepare_with_pagewell
