"""Runs an unchanged script with PyTorch and CuPy on pagewell."""

import argparse
import os
import runpy
import sys

from ._config import source_of
from ._errors import PagewellError
from ._launcher import serve


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pagewell", description=__doc__)
    parser.add_argument("--config", help="a preset's name, or a TOML file")
    parser.add_argument("--check", action="store_true", help="look for memory bugs")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.check:
        os.environ["PAGEWELL_CHECK"] = "1"
    try:
        serve(source_of(options.config))
    except PagewellError as error:
        parser.error(str(error))
    if not options.module and not os.path.exists(options.script):
        parser.error(f"there is no file {options.script!r}")

    sys.argv = [options.script, *options.arguments]
    if options.module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
        runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    main()
