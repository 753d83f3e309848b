"""Puts in the wheel the C library, and the source of PyTorch's adapter."""

import json
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

HERE = Path(__file__).resolve().parent


def build_library() -> Path:
    if shutil.which("cargo") is None:
        raise SystemExit("building pagewell needs Rust: cargo is not on the PATH")
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.PIPE).stdout
    files = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    return Path(next(name for name in files if name.endswith("libpagewell_ffi.so")))


class BuildWithLibraries(build_py):
    def run(self) -> None:
        super().run()
        package = HERE / "python" if self.editable_mode else Path(self.build_lib)
        package /= "pagewell"
        shutil.copy(build_library(), package)
        shutil.rmtree(package / "adapter", ignore_errors=True)
        shutil.copytree(HERE / "adapter", package / "adapter")
        shutil.copy(HERE / "include" / "pagewell.h", package / "adapter")


class WheelForAnyPython(bdist_wheel):
    """The libraries are loaded with ctypes, so only the platform matters."""

    def get_tag(self) -> tuple[str, str, str]:
        return ("py3", "none", super().get_tag()[2])


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildWithLibraries, "bdist_wheel": WheelForAnyPython},
)
