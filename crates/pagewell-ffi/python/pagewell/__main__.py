"""Runs an unchanged script with PyTorch and CuPy on pagewell."""

import argparse
import importlib.abc
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import cupy, torch
from ._config import configure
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
                self._install(name)

        loader.exec_module = execute_and_install
        return spec

    def _install(self, name: str) -> None:
        try:
            self._installers[name]()
        except PagewellError as error:
            raise SystemExit(f"pagewell: cannot serve {name}: {error}") from error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pagewell", description=__doc__)
    parser.add_argument("--config", help="a preset's name, or a TOML file")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        configure(options.config)
    except PagewellError as error:
        parser.error(str(error))
    if not options.module and not os.path.exists(options.script):
        parser.error(f"there is no file {options.script!r}")

    sys.meta_path.insert(0, _AfterImport({"torch": torch.install, "cupy": cupy.install}))
    sys.argv = [options.script, *options.arguments]
    if options.module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
        runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    main()
