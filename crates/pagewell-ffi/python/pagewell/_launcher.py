"""Has PyTorch and CuPy use pagewell once they are imported, here and in spawned children."""

import importlib.abc
import importlib.util
import multiprocessing.spawn
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import cupy, torch
from ._config import apply
from ._errors import PagewellError


class _AfterImport(importlib.abc.MetaPathFinder):
    """Installs pagewell once the script imports a library, so the script can set it up first."""

    def __init__(self, installers: dict[str, Callable[[], None]]) -> None:
        self._installers = installers
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._installers or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self.install(name)

        loader.exec_module = execute_and_install
        return spec

    def install(self, name: str) -> None:
        try:
            self._installers[name]()
        except PagewellError as error:
            raise SystemExit(f"pagewell: cannot serve {name}: {error}") from error


class _ServeChild:
    """Unpickling it calls `serve`."""

    def __init__(self, toml: str | None) -> None:
        self._toml = toml

    def __reduce__(self) -> tuple[Any, ...]:
        return serve, (self._toml,)


def serve(toml: str | None) -> None:
    apply(toml)
    installers: dict[str, Callable[[], None]] = {"torch": torch.install, "cupy": cupy.install}
    finder = _AfterImport(installers)
    sys.meta_path.insert(0, finder)
    # A fork server has imported them before it forks.
    for name in installers.keys() & sys.modules.keys():
        finder.install(name)

    # A child unpickles this first, before it imports the script.
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_with_pagewell(name: str) -> dict[str, Any]:
        return {**prepare(name), "pagewell": _ServeChild(toml)}

    multiprocessing.spawn.get_preparation_data = prepare_with_pagewell
