"""Programs that are correct on PyTorch's and CuPy's allocators, and easy to break, on a GPU."""

import pytest

# An array that a side stream made is read late on the main stream, with no `record_stream`.
READ_LATE = """
        side, seen = torch.cuda.Stream(), full(64, 0)
        with torch.cuda.stream(side):
            gradient = full(64, 7)
        torch.cuda._sleep(1), torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        seen.copy_(gradient)
        del gradient
"""
both_drivers = pytest.mark.parametrize(
    "env", [{}, {"PAGEWELL_CONTEXT_EVENTS": "0"}], ids=["events", "no_events"]
)


@both_drivers
@pytest.mark.parametrize(
    "threat",
    [
        "with torch.cuda.stream(torch.cuda.Stream()): kept = [full(64, 9) for _ in range(3)]",
        "torch.cuda.empty_cache()",
        "kept = [torch.empty(MIB // 2, dtype=torch.uint8, device='cuda') for _ in range(200)]",
    ],
    ids=["third_stream", "empty_cache", "small_tensors"],
)
def test_freed_memory_stays_until_every_streams_work_is_done(on_torch, threat, env):
    script = f"""{READ_LATE}
        {threat}
        assert holds(seen, 7)
    """
    on_torch(script, env=env)


def test_memory_does_pass_to_another_stream_once_that_work_is_done(on_torch):
    on_torch("""
        for _ in range(16):
            with torch.cuda.stream(torch.cuda.Stream()):
                full(256, 1)
            torch.cuda.synchronize()
        assert torch.cuda.memory_reserved() < 600 * MIB
    """)


@both_drivers
def test_cupys_freed_memory_stays_until_every_streams_work_is_done(on_cupy, env):
    script = """
        reader, other, old, seen = new_stream(), new_stream(), full(64, 7), full(64, 0)
        spin((1,), (1,), ()), cupy.positive(seen, out=seen), cupy.cuda.Device().synchronize()
        with reader:
            spin((1,), (1,), ())
            cupy.positive(old, out=seen)
        del old
        with other:
            new = full(64, 9)
        reader.synchronize()
        assert holds(seen, 7)
    """
    on_cupy(script, env=env)


def test_fsdp2_with_a_loaders_stream_trains_to_the_same_weights(gpu, python):
    script = """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        torch.cuda.set_device(0), torch.manual_seed(1)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        layers = [torch.nn.Linear(4096, 4096, bias=False, device="cuda") for _ in range(3)]
        model = fully_shard(torch.nn.Sequential(*map(fully_shard, layers)))
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.001), torch.cuda.Stream()
        for rows in range(4096, 60000, 12288):
            with torch.cuda.stream(loader):
                batch = torch.ones(rows, 4096, device="cuda")
            torch.cuda.current_stream().wait_stream(loader)
            batch.record_stream(torch.cuda.current_stream())
            model(batch[:32]).pow(2).mean().backward()
            torch.cuda._sleep(300_000_000)
            optimizer.step(), optimizer.zero_grad()
        print("sums", [it.to_local().double().sum().item() for it in model.parameters()])
        dist.destroy_process_group()
    """
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    outputs = [python(script, *launcher, env=env) for launcher in ([], ["-m", "pagewell"])]
    own, ours = (output.split("sums")[1].splitlines()[0] for output in outputs)
    assert own == ours


@both_drivers
def test_a_stream_that_waits_for_the_host_holds_up_no_other(on_torch, env):
    script = """
        from random_programs.gate import Gate
        full(1, 0), torch.cuda.synchronize()
        side, gate = torch.cuda.Stream(), Gate()
        for mib in (256, 300, 1, 200):
            gate.close(side.cuda_stream)
            full(mib, 1).record_stream(side)
            with torch.cuda.stream(side):
                full(mib, 2)
            kept = [full(mib, 3) for _ in range(3)]
            torch.cuda.current_stream().synchronize()
            gate.let_go()
    """
    on_torch(script, env=env)


def test_a_graph_gets_no_memory_that_earlier_work_on_its_stream_reads(on_torch):
    on_torch("""
        stream, seen = torch.cuda.Stream(), full(64, 0)
        def capture():
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            output = full(64, 9)
            graph.capture_end()
            return graph, output
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            first = capture()
            first[0].replay(), torch.cuda._sleep(1), torch.cuda.synchronize()
            old = full(64, 7)
            torch.cuda._sleep(1_000_000_000)
            seen.copy_(old)
            del old
            graph, output = capture()
        graph.replay()
        torch.cuda.synchronize()
        assert holds(seen, 7) and holds(output, 9)
    """)


# Another thread frees on one stream and misses on another, which needs a fence over the context.
MISS_ELSEWHERE = """
        import concurrent.futures
        def miss():
            for mib in (64, 96, 128):
                with on(new_stream()):
                    full(mib, 1)
        def miss_elsewhere():
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                thread.submit(miss).result()
"""


@pytest.mark.parametrize("by_method", [True, False])
def test_a_capture_of_cupys_that_allocates_nothing_survives_a_miss_elsewhere(on_cupy, by_method):
    on_cupy(f"""{MISS_ELSEWHERE}
        on, runtime = lambda stream: stream, cupy.cuda.runtime
        array, stream = full(8, 1), new_stream()
        array += array
        runtime.deviceSynchronize()
        with stream:
            stream.begin_capture() if {by_method} else runtime.streamBeginCapture(stream.ptr, 2)
            array += array
            miss_elsewhere()
            if {by_method}:
                stream.end_capture().launch()
            else:
                graph = runtime.graphInstantiate(runtime.streamEndCapture(stream.ptr))
                runtime.graphLaunch(graph, stream.ptr)
            assert holds(array, 4)
    """)


@pytest.mark.parametrize("capturer", ["torch", "cupy", "driver", "silent library"])
def test_any_capture_beside_pytorch_survives_a_miss_elsewhere(on_torch, tmp_path, capturer):
    (tmp_path / "warp.py").touch()
    on_torch(f"""{MISS_ELSEWHERE}
        import ctypes
        on, new_stream, driver = torch.cuda.stream, torch.cuda.Stream, ctypes.CDLL("libcuda.so.1")
        tensor, stream, graph = full(8, 1), new_stream(), ctypes.c_void_p()
        if "{capturer}" == "torch":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
                tensor.fill_(2)
                miss_elsewhere()
        elif "{capturer}" == "cupy":
            import cupy
            (stream := cupy.cuda.Stream(non_blocking=True)).begin_capture()
            miss_elsewhere()
            stream.end_capture()
        else:
            if "{capturer}" == "driver":
                tensor.record_stream(stream)
            else:
                import warp
            handle = ctypes.c_void_p(stream.cuda_stream)
            assert driver.cuStreamBeginCapture_v2(handle, 2) == 0
            miss_elsewhere()
            assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
    """)


def test_a_sleep_keeps_what_one_graph_passes_to_the_next(on_torch):
    on_torch("""
        source, graphs = full(64, 2), [torch.cuda.CUDAGraph() for _ in range(2)]
        with torch.cuda.graph(graphs[0]):
            passed = source * 3
        with torch.cuda.graph(graphs[1], pool=graphs[0].pool()):
            output = passed + 1
        del passed
        graphs[0].replay()
        pagewell.sleep(), pagewell.wake()
        graphs[1].replay()
        assert holds(output, 7)
    """)


@pytest.mark.parametrize("preset", ["auto", "exclusive"])
def test_legacy_ipc_is_refused_under_auto_and_right_under_exclusive(on_cupy, preset):
    script = """
        import os, subprocess, sys
        runtime = cupy.cuda.runtime
        READ = '''if True:
            import cupy, sys
            pointer = cupy.cuda.runtime.ipcOpenMemHandle(bytes.fromhex(sys.argv[1]))
            memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, 1, None, 0), 0)
            sys.exit(int(cupy.ndarray(1, "uint8", memory).get()[0]))'''
        for size in (4096, 3 * MIB):
            arrays = [cupy.full(size, value, "uint8") for value in (5, 6)]
            runtime.deviceSynchronize()
            if os.environ["PAGEWELL_PRESET"] == "auto":
                pytest.raises(runtime.CUDARuntimeError, runtime.ipcGetMemHandle, arrays[1].data.ptr)
            else:
                handle = bytes(runtime.ipcGetMemHandle(arrays[1].data.ptr)).hex()
                assert subprocess.run([sys.executable, "-c", READ, handle]).returncode == 6
    """
    on_cupy(script, env={"PAGEWELL_PRESET": preset})


def test_the_base_of_a_tensor_in_a_plain_page_is_that_pages(on_torch):
    script = """
        import ctypes
        from pagewell._native import _library, manager
        first, second = (torch.empty(1024, device="cuda") for _ in range(2))
        base, size = ctypes.c_void_p(second.data_ptr()), ctypes.c_size_t()
        _library.pagewell_internal_plain_page(manager(0), ctypes.byref(base), ctypes.byref(size))
        margin = 512 if "PAGEWELL_CHECK" in os.environ else 0
        assert 0 <= first.data_ptr() - base.value <= margin
        assert first.data_ptr() < second.data_ptr() < base.value + size.value
    """
    on_torch(script, env={"PAGEWELL_PRESET": "sliced"})


def test_a_mempool_tensor_can_be_freed_while_caching_is_off(on_torch):
    on_torch("""
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            freed, neighbour = (torch.ones(1024, device="cuda") for _ in range(2))
        torch.cuda.caching_allocator_enable(False)
        uncached = torch.cuda.caching_allocator_alloc(4096)
        del freed
        torch.cuda.caching_allocator_delete(uncached)
        torch.cuda.caching_allocator_enable(True)
        assert holds(neighbour, 1)
    """)


@pytest.mark.parametrize(("value", "served"), [("0", 8), ("1", 0)])
def test_the_variable_that_turns_caching_off_is_read_as_pytorch_does(on_torch, value, served):
    script = f"kept = full(8, 1); assert pagewell.usage().bytes_in_use == {served} * MIB"
    on_torch(script, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": value})


def test_another_backend_is_refused_at_the_start(gpu, python):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    output = python("import torch; print('started')", "-m", "pagewell", env=env, status=1)
    assert "'cudaMallocAsync'" in output and "started" not in output


def test_the_tighter_of_the_limit_and_the_fraction_holds(on_torch):
    on_torch("""
        pagewell.set_limit("1GiB")
        torch.cuda.set_per_process_memory_fraction(0.9)
        assert pagewell.usage().limit == 1 << 30
        pytest.raises(torch.OutOfMemoryError, empty, 2048)
        torch.cuda.set_per_process_memory_fraction(0.005)
        pagewell.set_limit("2GiB")
        assert pagewell.usage().limit == int(0.005 * pagewell.usage().capacity)
        torch.cuda.set_per_process_memory_fraction(1.0)
        assert pagewell.usage().limit == 2 << 30
    """)


def test_cublas_workspaces_outlast_the_graphs_that_use_them(on_torch):
    on_torch("""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            matrix = torch.ones(64, 1 << 16, device="cuda")
            matrix @ matrix.T
        with torch.cuda.graph(graph, stream=stream):
            product = matrix @ matrix.T
        counted, held = torch.cuda.memory_allocated(), pagewell.usage().bytes_in_use
        # From PyTorch 2.12, destroying any graph of the stream does this.
        torch._C._cuda_clearCublasWorkspaces()
        workspaces = counted - torch.cuda.memory_allocated()
        assert workspaces >= MIB and pagewell.usage().bytes_in_use == held
        torch.cuda.synchronize()
        bystanders = [full(2, 9) for _ in range(40)]
        graph.replay()
        assert holds(product, 1 << 16) and all(holds(each, 9) for each in bystanders)
        del graph, bystanders
        assert pagewell.usage().bytes_in_use <= held - workspaces
    """)


def test_workspaces_do_not_pile_up_in_a_pool_that_outlives_its_graphs(on_torch):
    on_torch("""
        matrix, pool, held = torch.ones(64, 4096, device="cuda"), torch.cuda.graph_pool_handle(), []
        matrix @ matrix.T
        def capture():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
                matrix @ matrix.T
            torch._C._cuda_clearCublasWorkspaces()
            return graph
        lasting = capture()
        for _ in range(12):
            capture(), time.sleep(0.1)
            held.append(pagewell.usage().bytes_reserved)
        assert held[-1] <= held[3], held
    """)
