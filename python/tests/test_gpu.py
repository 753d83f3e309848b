"""What holds for PyTorch on a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("gpu")


def test_record_stream_protects_a_slow_reader_and_its_absence_shows(on_torch):
    on_torch("""
        def race(side, protected):
            old, seen = full(8, 7), full(8, 0)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(200_000_000)
                seen.copy_(old)
            if protected:
                old.record_stream(side)
            del old
            new = full(8, 9)
            torch.cuda.synchronize()
            return holds(seen, 7)
        assert race(torch.cuda.Stream(), True)
        assert not race(torch.cuda.Stream(), False)
        import cupy
        for _ in range(80):
            foreign = cupy.cuda.Stream(non_blocking=True)
            with torch.cuda.stream(torch.cuda.ExternalStream(foreign.ptr)):
                full(4, 1)
        assert race(torch.cuda.ExternalStream(foreign.ptr), True)
        del foreign
        torch.cuda.empty_cache()
        assert pagewell.usage().bytes_reserved == 0
    """)


def test_statistics_the_fraction_and_running_out(on_torch):
    on_torch("""
        kept, nothing = full(100, 1), empty(0)
        full(300, 2)
        assert torch.cuda.memory_allocated() == 100 * MIB
        assert torch.accelerator.memory_allocated() == 100 * MIB
        assert torch.cuda.max_memory_allocated() == 400 * MIB <= torch.cuda.memory_reserved()
        torch.accelerator.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_reserved() < 110 * MIB
        assert "Allocated memory" in torch.cuda.memory_summary()
        torch.cuda.set_per_process_memory_fraction(500 * MIB / pagewell.usage().capacity)
        assert 0 < torch.cuda.get_per_process_memory_fraction() < 0.5
        explained = "(?s)^CUDA out of memory.*100.00 MiB live.*help"
        with pytest.raises(torch.OutOfMemoryError, match=explained):
            full(450, 3)
        with pytest.raises(torch.OutOfMemoryError, match="(?s)^CUDA out of memory.*never fit"):
            full(1 << 20, 3)
        assert holds(kept, 1) and holds(full(100, 3), 3)
        with pytest.raises(pagewell.PagewellError, match="too late"):
            pagewell.torch.install("sliced")
    """)


def test_graphs_keep_their_memory_until_they_are_released(on_torch):
    on_torch("""
        static, first, second = full(16, 1), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(first):
            middle = (static + 1) * 2 + 1
        with torch.cuda.graph(second, pool=first.pool()):
            output = middle + 10
            del middle
        bystanders = [full(16, 9) for _ in range(8)]
        torch.cuda.empty_cache()
        static.fill_(2)
        first.replay()
        del first
        bystanders += [full(16, 9) for _ in range(8)]
        second.replay()
        assert holds(output, 17) and all(holds(each, 9) for each in bystanders)
        assert pagewell.usage().bytes_pending >= 16 * MIB
        del second, output, static, bystanders
        torch.cuda.synchronize()
        time.sleep(0.5)
        torch.cuda.empty_cache()
        assert pagewell.usage().bytes_pending == 0 and pagewell.usage().bytes_reserved < 4 * MIB

        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).cuda()
        batch = torch.randn(32, 64, device="cuda", requires_grad=True)
        wanted = torch.autograd.grad(model(batch).sum(), batch)[0]
        sample = torch.zeros_like(batch).requires_grad_()
        graphed = torch.cuda.make_graphed_callables(model, (sample,))
        assert torch.equal(torch.autograd.grad(graphed(batch).sum(), batch)[0], wanted)
    """)


def test_a_compiled_model_gives_what_the_plain_one_does(on_torch):
    on_torch("""
        def gated(x, w): return (torch.sigmoid(x @ w) * x).sum(0)
        x, w = torch.randn(2048, 512, device="cuda"), torch.randn(512, 512, device="cuda")
        before = pagewell.usage()
        torch.testing.assert_close(torch.compile(gated)(x, w), gated(x, w), rtol=1e-3, atol=1e-3)
        assert pagewell.usage().hits > before.hits
    """)


def test_without_the_adapter_pytorch_keeps_its_allocator_and_a_sleep_or_limit_raises(python):
    script = """
        import pagewell, pytest, subprocess, sys, torch
        pagewell.torch.install(), pagewell.torch.install()
        assert torch.ones(1 << 20, device="cuda").sum() == 1 << 20
        assert pagewell.usage().misses == 0 < torch.cuda.memory_reserved()
        for call in (pagewell.sleep, lambda: pagewell.set_limit("1GiB")):
            pytest.raises(pagewell.PagewellError, call).match("would not reach.*no C.. compiler")
        child = "import pagewell; pagewell.torch.install({'limit': '1GiB'})"
        assert subprocess.run([sys.executable, "-c", child]).returncode == 1
    """
    output = python(script, env={"CXX": "missing++", "PAGEWELL_CACHE": "cache"})
    assert output.count("PyTorch keeps its own allocator") == 1
    assert "the configuration's limit would not reach" in output


def test_installing_too_late_says_so(python):
    script = "import torch, pagewell; torch.ones(1, device='cuda'); pagewell.torch.install()"
    assert "too late" in python(script, status=1)


def test_the_launcher_gives_both_libraries_one_pool_and_budget(python, tmp_path):
    script = """
        import cupy, torch, pagewell, pytest
        tensor = torch.ones(60 << 20, dtype=torch.uint8, device="cuda")
        array = cupy.ones(20 << 20, dtype="uint8")
        assert pagewell.usage().bytes_in_use == 80 << 20
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="under a limit of 100") as info:
            cupy.ones(60 << 20, dtype="uint8")
        assert isinstance(info.value, pagewell.OutOfMemoryError)
        del tensor
        assert cupy.ones(60 << 20, dtype="uint8").min() == 1
        assert pagewell.snapshot()["usage"]["limit"] == 100 << 20
    """
    (tmp_path / "c.toml").write_text('limit = "100MiB"\nrecord = "trace.csv"')
    python(script, "-m", "pagewell", "--config", "c.toml")
    assert (tmp_path / "trace.csv").read_text().count(f",{60 << 20},") == 2


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_snippets_of_the_docs_run(python, page):
    text = (Path(__file__).parents[2] / page).read_text()
    snippets = [part.split("```")[0] for part in text.split("```python\n")[1:]]
    assert snippets
    for snippet in snippets:
        python(snippet)


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_distributed_data_parallel(backend, ranks):
    example = Path(__file__).parents[1] / "examples" / "ddp.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={29700 + ranks}"]
    done = subprocess.run([*command, example, backend], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"{backend} rank") == ranks
