"""The check mode: from C, from Python on a mock of the driver, and under PyTorch and CuPy."""

import re

import pytest

ON = {"PAGEWELL_CHECK": "1"}


def test_destroying_a_manager_reports_its_faults_and_leaks(run):
    output = run("""
        manager = Manager("create_host", b"check = true")
        pointer = manager.allocate(100)
        ctypes.memset(pointer, 0, 101)
        manager.free(pointer)
        leaked = [manager.allocate(100) for _ in range(2)]
        manager.destroy()
    """)
    assert "a write past the end: at offset 100 of an allocation of 100 bytes" in output
    assert re.search(r"made at\n    \S+c_library.py:\d+, in call\n  freed at\n    \S+", output)
    assert "never freed: 200 B in 2 allocations" in output


def test_a_callback_gets_the_faults_and_the_leaks_go_to_standard_error(on_mock):
    output = on_mock("""
        import inspect
        from pagewell._native import api, manager
        os.environ["PAGEWELL_CHECK"] = "1"
        def make(size):
            pointer = c_void_p()
            with pagewell.label("scores"):
                return api.alloc(manager(0), size, None, pointer) or pointer
        line = inspect.currentframe().f_lineno - 1
        def finish(pointer): api.free(manager(0), pointer)

        found = []
        pagewell.on_finding(lambda finding: (found.append(finding), print(finding.fault)), 0)
        freed, live = make(64), make(32)
        finish(freed)
        assert pagewell.check(0) == 0
        ctypes.memset(freed.value + 8, 0, 1)
        assert pagewell.check(0) == 1
        [it] = found
        assert (it.fault, it.offset, it.size, it.label) == ("write after free", 8, 64, "scores")
        assert it.made_at.endswith(f"script.py:{line}, in make"), it.made_at
        assert it.freed_at.endswith(", in finish") and it.made_at in str(it)
        ctypes.memset(live, 0, 33)
    """)
    assert "overrun\n" in output and "past the end" not in output
    assert 'never freed: 32 B in 1 allocation, labelled "scores"' in output


def test_the_launcher_turns_the_mode_on_beside_a_configuration(python):
    script = """
        import ctypes
        from c_library import Manager
        manager = Manager("create_host", b"preset = 'sliced'")
        assert set(ctypes.string_at(manager.allocate(4), 4)) == {255}
    """
    python(script, "-m", "pagewell", "--check", "--config", "sliced")


def test_a_tensor_that_was_never_written_is_nan_in_every_float_type(on_torch):
    script = """
        types = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2".split()
        for dtype in (getattr(torch, name) for name in types):
            assert torch.empty(1000, dtype=dtype, device="cuda").float().isnan().all()
        assert holds(torch.zeros(1000, device="cuda"), 0) and pagewell.check() == 0
    """
    on_torch(script, env=ON)


def test_a_graph_whose_input_was_freed_gives_nan(on_torch):
    script = """
        x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2 + 1
        graph.replay()
        assert holds(y, 3)
        del x
        graph.replay()
        assert y.isnan().all()
    """
    on_torch(script, env=ON)


@pytest.mark.parametrize("records", [False, True])
def test_a_prefetcher_gives_nan_unless_it_records_its_stream(on_torch, tmp_path, records):
    (tmp_path / "check.toml").write_text("check.delay_streams = 1")
    script = f"""
        side, main, sums = torch.cuda.Stream(), torch.cuda.current_stream(), []
        host = torch.ones(1000).pin_memory()
        host.cuda().sum().item()
        for _ in range(20):
            with torch.cuda.stream(side):
                batch = host.to("cuda", non_blocking=True)
            main.wait_stream(side)
            if {records}:
                batch.record_stream(main)
            sums.append(batch.sum())
            del batch
        assert bool(torch.stack(sums).isnan().any()) != {records}
    """
    on_torch(script, env={"PAGEWELL_CONFIG": "check.toml"})


def test_a_kernel_that_overruns_by_one_element_is_named_with_its_line(on_cupy):
    script = """
        fill = cupy.RawKernel('''extern "C" __global__ void fill(float *to, int count) {
            if (threadIdx.x <= count) to[threadIdx.x] = 1; }''', "fill")
        def make_scores(): return cupy.empty(100, "float32")
        fill((1,), (128,), (make_scores(), cupy.int32(100)))
        assert pagewell.check() == 1
    """
    output = on_cupy(script, env=ON)
    assert "at offset 400 of an allocation of 400 bytes" in output and "in make_scores" in output
