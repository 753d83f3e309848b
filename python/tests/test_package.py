"""What holds with no GPU, PyTorch or CuPy."""

import dataclasses
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest

import pagewell
from pagewell import _adapter
from pagewell._config import configure

HEADER = Path(__file__).parents[2] / "crates/pagewell-ffi/include/pagewell.h"


def test_the_package_and_its_library_have_one_version():
    assert pagewell.__version__ == version("pagewell")


def test_usage_has_the_fields_of_the_c_struct():
    struct = re.search(r"struct pagewell_usage \{(.*?)\}", HEADER.read_text(), re.S)[1]
    names = [field.name for field in dataclasses.fields(pagewell.Usage)]
    assert re.findall(r"uint64_t (\w+);", struct) == names


@pytest.mark.parametrize(("module", "name"), [("torch", "PyTorch"), ("cupy", "CuPy")])
def test_a_missing_library_is_named(monkeypatch, module, name):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(pagewell.PagewellError, match=f"{name} cannot be imported"):
        getattr(pagewell, module).install()


def test_a_missing_driver_or_device_is_named():
    with pytest.raises(pagewell.PagewellError, match="no CUDA driver|device 9999"):
        pagewell.usage(9999)
    with pytest.raises(pagewell.ConfigError, match="not a device ordinal"):
        pagewell.trim(2**32)


@pytest.mark.parametrize("size", [-1, "1,5GiB", "many", "120%", "x%", 1.5, "1\0"])
def test_a_wrong_size_is_refused(size):
    with pytest.raises(pagewell.ConfigError):
        pagewell.set_limit(size)


def test_a_config_is_a_preset_text_a_file_or_a_mapping_and_may_be_repeated(python, tmp_path):
    (tmp_path / "a=b").write_text('preset = "sliced"', encoding="utf-16")
    python("""
        import pathlib, pagewell, pytest
        from pagewell._config import configure
        mapping = {"preset": "sliced", "page_size": None}
        same = ['preset = "sliced"', "a=b", pathlib.Path("a=b"), mapping]
        for config in [None, "sliced", *same, None]:
            configure(config)
        with pytest.raises(pagewell.ConfigError, match="already has another"):
            configure({"pool": [{"type": "sliced", "up_to": 5}, {"type": "direct"}]})
    """)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (7, "is not a preset"),
        ("missing.toml", "cannot read"),
        ({"limit": object()}, "cannot be a value"),
        ({"ceiling": float("nan")}, "cannot be a value"),
        ({"limt": 5}, "^`limt`: unknown key; did you mean `limit`\\?$"),
        ("\nlimit = 'x'", "^line 2: `limit`"),
    ],
)
def test_a_wrong_config_is_explained(config, message):
    with pytest.raises(pagewell.ConfigError, match=message):
        configure(config)


def test_a_config_file_that_is_not_utf_8_is_refused_with_its_line(tmp_path):
    (tmp_path / "old.toml").write_text('limit = "1G"\nrecord = "café.csv"', encoding="cp1252")
    with pytest.raises(pagewell.ConfigError, match="line 2.*save .* as UTF-8"):
        configure(tmp_path / "old.toml")


def test_the_launcher_runs_a_script_as_python_would(python):
    script = "import sys; print(__name__, sys.argv, 'torch' in sys.modules); sys.exit(3)"
    assert python(script, "-m", "pagewell", status=3) == python(script, status=3)


def test_the_launcher_reports_a_wrong_config_before_the_script_runs(python):
    output = python("print('ran')", "-m", "pagewell", "--config", "slicd", status=2)
    assert "did you mean `sliced`" in output and "ran" not in output
    output = python("", "-m", "pagewell", env={"PAGEWELL_PRESET": "x"}, status=2)
    assert "PAGEWELL_PRESET" in output


def test_the_launcher_installs_at_import_and_never_falls_back_silently(python, tmp_path):
    (tmp_path / "torch.py").write_text("class version: cuda = None")
    output = python("print('before', flush=True); import torch", "-m", "pagewell", status=1)
    assert "before" in output and "built without CUDA" in output


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawned_children_get_the_launchers_configuration(python, method, tmp_path):
    (tmp_path / "once.toml").write_text('preset = "sliced"')
    script = f"""
        import multiprocessing, os, sys
        from pagewell._config import _applied

        def report(depth):
            print(depth, _applied[0].text.strip(), type(sys.meta_path[0]).__name__, flush=True)
            if depth < 2:
                context = multiprocessing.get_context("{method}")
                child = context.Process(target=report, args=[depth + 1])
                child.start(), child.join()

        if __name__ == "__main__":
            os.remove("once.toml")
            report(0)
    """
    output = python(script, "-m", "pagewell", "--config", "once.toml")
    assert output.splitlines() == [f'{n} preset = "sliced" _AfterImport' for n in range(3)]


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds the adapter with a compiler that only notes its calls."""
    header = tmp_path / "torch/include/c10/cuda/CUDACachingAllocator.h"
    header.parent.mkdir(parents=True)
    header.write_text("virtual void markCaptureBegin(\n int);")
    compiler = tmp_path / "c++"
    compiler.write_text(
        '#!/bin/sh\necho "$@" >> "$0.calls"; sleep 0.3; [ -e "$0.broken" ] && exit 1\n'
        'for last; do :; done; echo built > "$last"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("PAGEWELL_CACHE", str(tmp_path / "a cache"))
    return lambda version="2.11": _adapter.build(tmp_path / "torch", version, True)


def test_eight_ranks_compile_the_adapter_once_for_each_pytorch(build, tmp_path):
    with ThreadPoolExecutor(8) as ranks:
        built = set(ranks.map(lambda _: build().read_text(), range(8)))
    [call] = (tmp_path / "c++.calls").read_text().splitlines()
    assert built == {"built\n"} and "-DHAS_markCaptureBegin" in call
    assert build("2.16") != build()


def test_a_compiler_that_fails_or_is_missing_is_named(build, tmp_path, monkeypatch):
    (tmp_path / "c++.broken").touch()
    for _ in range(2):
        pytest.raises(pagewell.PagewellError, build).match("failure.log says why")
    assert len((tmp_path / "c++.calls").read_text().splitlines()) == 1
    monkeypatch.setenv("CXX", "missing++")
    pytest.raises(pagewell.PagewellError, build).match("no C.. compiler 'missing")


def test_the_wheel_has_the_program():
    program = Path(sys.executable).with_name("pagewell")
    if not program.exists():
        program = Path(pagewell.__file__).parents[1] / "bin/pagewell"
    command = [program, "replay", "gpt2_train", "--preset", "auto", "--passes", "0"]
    assert "gpt2_train" in subprocess.run(command, capture_output=True, text=True).stdout
