"""CuPy on a GPU."""

import pytest

pytestmark = pytest.mark.usefixtures("gpu")


def test_cupy_streams_graphs_and_recording(python, tmp_path):
    python("""
        import time, cupy, pagewell
        pagewell.cupy.install({"limit": "64MiB"})
        slow = cupy.RawKernel('''extern "C" __global__ void slow(int* out, int value) {
            for (long long start = clock64(); clock64() - start < 20000000;) {}
            out[0] = value; }''', "slow")
        for _ in range(20):
            with cupy.cuda.Stream(non_blocking=True):
                slow((1,), (1,), (cupy.empty(12 << 20, "int32"), cupy.int32(7)))
            new = cupy.full(12 << 20, 9, "int32")
            cupy.cuda.runtime.deviceSynchronize()
            assert new[0] == 9
            del new
        assert len(pagewell.cupy.streams._kept) <= 2

        side, old = cupy.cuda.Stream(non_blocking=True), cupy.empty(1 << 20, "int32")
        slow((1,), (1,), (old, cupy.int32(7)), stream=side)
        pagewell.cupy.record_stream(old, side)
        del old
        new = cupy.full(1 << 20, 9, "int32")
        side.synchronize()
        assert new[0] == 9

        with side:
            (new + 1) * 2  # compiles the kernels, which a capture would forbid
            side.begin_capture()
            output = (new + 1) * 2
            graph = side.end_capture()
            bystanders = [cupy.full(1 << 20, 5, "int32") for _ in range(4)]
            pagewell.trim()
            graph.launch()
            side.synchronize()
            assert output.min() == 20 and all(each.max() == 5 for each in bystanders)
        assert pagewell.usage().bytes_pending == 4 << 20
        del graph
        time.sleep(0.5)
        pagewell.trim()
        assert pagewell.usage().bytes_pending == 0

        pagewell.set_limit("50%")
        pagewell.set_max_cached(0)
        pagewell.start_recording("trace.csv")
        cupy.empty(123_456_789, "uint8")
        pagewell.record_step()
        pagewell.stop_recording()
        assert pagewell.usage().bytes_cached == 0 and pagewell.usage().limit > 1 << 30
    """)
    rows = (tmp_path / "trace.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows[-3:]] == ["alloc", "free", "step"]


def test_case_53_a_stream_that_is_not_registered_invalidates_no_capture(python):
    python("""
        import cupy, pagewell
        pagewell.cupy.install()
        owner, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
        source = cupy.full(1 << 20, 9, "int32")
        (source + 1) * 2  # compiles the kernels, which a capture would forbid
        with cupy.cuda.ExternalStream(owner.ptr):
            cupy.ones(8 << 20, "int32")
        cupy.cuda.runtime.deviceSynchronize()
        with side:
            side.begin_capture()
            output = (source + 1) * 2
            graph = side.end_capture()
            graph.launch()
            assert output.min() == 20
    """)


def test_case_54_a_new_thread_allocates_on_its_per_thread_stream(python):
    python("""
        import concurrent.futures, cupy, pagewell
        pagewell.cupy.install()
        cupy.empty(1)

        def work(value):
            with cupy.cuda.Stream.ptds:
                return int(cupy.full(1 << 20, value, "int32").max())

        for value in range(3):
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                assert thread.submit(work, value).result() == value
    """)


def test_case_55_arrays_that_only_cycles_keep_are_collected_before_running_out(python):
    python("""
        import gc, cupy, pagewell
        pagewell.cupy.install({"limit": "64MiB"})
        gc.disable()
        for _ in range(10):
            cycle = [cupy.empty(24 << 20, "uint8")]
            cycle.append(cycle)
    """)


def test_a_stream_from_external_may_be_destroyed_by_its_owner(python):
    python("""
        import cupy, pagewell
        from cupy.cuda import runtime
        pagewell.cupy.install()

        class Foreign:
            def __init__(self): self.handle = runtime.streamCreate()
            def __cuda_stream__(self): return (0, self.handle)

        for value in range(5):
            owner = Foreign()
            with cupy.cuda.Stream.from_external(owner):
                assert cupy.full(1 << 22, value, "int32").max() == value
            runtime.streamDestroy(owner.handle)
            pagewell.trim()
        assert not pagewell.cupy.streams._kept and pagewell.usage().bytes_reserved == 0
    """)


def test_the_default_pool_counts_limits_and_frees(on_cupy):
    on_cupy("""
        pool = cupy.get_default_memory_pool()
        kept = [full(8, 1), cupy.empty(100, "uint8")]
        full(64, 2)
        assert pool.used_bytes() == 8 * MIB + 512 and pool.total_bytes() >= 64 * MIB
        pool.free_all_blocks()
        assert pool.free_bytes() == pool.n_free_blocks() == 0
        assert pagewell.usage().bytes_reserved < 16 * MIB

        pagewell.set_limit("1GiB"), pool.set_limit(size=100 * MIB)
        assert pool.get_limit() == pagewell.usage().limit == 100 * MIB
        pytest.raises(cupy.cuda.memory.OutOfMemoryError, full, 100, 3)
        pool.set_limit(fraction=0.9)
        assert pagewell.usage().limit == 1 << 30 and full(100, 3).size

        del kept
        pool.set_limit(size=MIB)
        most = cupy.empty(768 << 10, "uint8")
        pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.empty, 512 << 10, "uint8")
    """)


def test_cupys_limit_from_the_environment_leaves_pytorch_alone(on_torch):
    script = """
        import cupy
        pagewell.cupy.install()
        tensor, array = empty(200), cupy.empty(60 * MIB, "uint8")
        pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.empty, 60 * MIB, "uint8")
    """
    on_torch(script, env={"CUPY_GPU_MEMORY_LIMIT": str(100 << 20)})


def test_a_stream_that_cupy_does_not_own_can_be_captured(on_cupy):
    on_cupy("""
        owner, source = new_stream(), full(4, 3)
        source + source
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream.from_external(owner) as stream:
            stream.begin_capture()
            output = source + source
            stream.end_capture().launch()
            assert holds(output, 6)
    """)


def test_every_peer_can_read_an_array_and_nccl_registers_no_graph(on_cupy):
    on_cupy("""
        import os
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
        runtime, arrays = cupy.cuda.runtime, [full(1, 7), full(64, 7)]
        runtime.deviceSynchronize()
        for device in range(runtime.getDeviceCount()):
            if device == 0 or runtime.deviceCanAccessPeer(device, 0):
                with cupy.cuda.Device(device):
                    assert all(holds(array, 7) for array in arrays)
    """)


def test_pytorch_on_its_own_allocator_keeps_its_captures(on_cupy):
    on_cupy("""
        import torch
        tensor, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        full(1, 1)
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            tensor += 1
            for mib in (64, 96, 128):
                with new_stream():
                    full(mib, 1)
        graph.replay()
        assert tensor.sum() == 16
    """)


def test_cupys_limit_leaves_a_pytorch_that_is_installed_later_alone(on_cupy):
    on_cupy("""
        import torch
        cupy.get_default_memory_pool().set_limit(100 * MIB)
        pagewell.torch.install()
        tensor = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
        pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.empty, 120 * MIB, "uint8")
    """)
