"""PyTorch's statistics, pools, snapshots and sharing, on a GPU."""


def test_statistics_add_up_both_allocators(on_torch):
    on_torch("""
        def stat(name): return torch.cuda.memory_stats()[name]
        small, pool = torch.empty(1, device="cuda"), torch.cuda.MemPool()
        empty(300)
        with torch.cuda.use_mem_pool(pool):
            inside = empty(100)
        large = empty(250)
        assert pagewell.usage().bytes_in_use == 250 * MIB + 4
        assert torch.cuda.memory_allocated() == torch.cuda.max_memory_allocated() == 350 * MIB + 512
        assert torch.cuda.memory_reserved() == pagewell.usage().bytes_reserved + 100 * MIB
        assert [stat(f"allocation.{it}.allocated") for it in ("small_pool", "large_pool")] == [1, 3]
        assert stat("requested_bytes.all.freed") == 300 * MIB
        assert stat("segment.all.current") == stat("num_device_alloc") - stat("num_device_free") > 2
        del inside
        torch.cuda.reset_peak_memory_stats(), torch.cuda.reset_accumulated_memory_stats()
        assert torch.accelerator.max_memory_allocated() == 250 * MIB + 512
        assert stat("allocation.all.allocated") == stat("num_device_alloc") == 0
    """)


def test_the_fraction_bounds_both_and_each_empties_the_others_cache(on_torch):
    on_torch("""
        seen, pool = [], torch.cuda.MemPool()
        torch._C._cuda_attach_out_of_memory_observer(lambda *figures: seen.append(figures[1]))
        torch.cuda.set_per_process_memory_fraction(500 * MIB / pagewell.usage().capacity)
        empty(400)
        with torch.cuda.use_mem_pool(pool):
            inside = empty(300)
        assert pagewell.usage().bytes_reserved == 0 and not seen
        pytest.raises(torch.OutOfMemoryError, empty, 250)
        outside = empty(150)
        with torch.cuda.use_mem_pool(pool):
            pytest.raises(torch.OutOfMemoryError, empty, 100)
        assert seen == [250 * MIB, 100 * MIB] and torch.cuda.memory_stats()["num_ooms"] == 2
        del pool, inside, outside
        gc.collect()
        assert empty(480).numel() and torch.cuda.memory_reserved() <= 500 * MIB
    """)


def test_a_snapshot_has_every_byte_and_opens_in_the_viewer(on_torch):
    on_torch("""
        from torch.cuda import _memory_viz
        torch.cuda.memory._record_memory_history(stacks="python")
        def make_the_teeth(): return [empty(40) for _ in range(8)][::2]
        tensors = [*make_the_teeth(), empty(130), torch.empty(9, device="cuda")]
        # The first snapshot ends by importing the compiler, which can outlast the idle period.
        held, snapshot = torch.cuda.memory_reserved(), torch.cuda.memory._snapshot()
        segments, events = snapshot["segments"], snapshot["device_traces"][0]
        assert sum(it["total_size"] for it in segments) == held
        assert all(sum(b["size"] for b in it["blocks"]) == it["total_size"] for it in segments)
        blocks = [block for it in segments for block in it["blocks"]]
        live = {it["address"]: it for it in blocks if it["state"] != "inactive"}
        assert {at: b["requested_size"] for at, b in live.items()} == {
            it.data_ptr(): it.nbytes for it in tensors
        }
        assert "make_the_teeth" in [it["name"] for it in live[tensors[0].data_ptr()]["frames"]]
        actions = [it["action"] for it in events]
        assert (actions.count("alloc"), actions.count("free_completed")) == (10, 4)
        assert abs(events[0]["time_us"] / 1e6 - time.time()) < 60
        for show in (_memory_viz.segsum, _memory_viz.trace, _memory_viz.trace_plot):
            assert show(snapshot)
    """)


def test_the_profiler_sees_memory(on_torch):
    on_torch("""
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True) as run:
            kept = empty(24)
        assert max(it.self_device_memory_usage for it in run.key_averages()) == 24 * MIB
    """)


def test_graphs_of_one_pool_share_pagewells_memory(on_torch):
    on_torch("""
        pool, graphs, held = torch.cuda.graph_pool_handle(), [], []
        for mib in (96, 64, 32):
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1], pool=pool):
                full(mib, 1)
            held.append(pagewell.usage().bytes_reserved // MIB)
        # PyTorch keeps the state of its random numbers in a small page.
        assert held == [98] * 3 and torch.cuda.memory_reserved() // MIB == 98
    """)


def test_a_stream_that_is_only_wrapped_can_be_captured(on_torch):
    on_torch("""
        import cupy
        owner, graph = cupy.cuda.Stream(non_blocking=True), torch.cuda.CUDAGraph()
        source = full(8, 1)
        with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(owner.ptr)):
            output = (source + 1) * 3
        graph.replay()
        assert holds(output, 6)
    """)


def test_a_graph_runs_after_a_sleep_that_discards_a_cache(on_torch):
    on_torch("""
        weights, graph = full(64, 3), torch.cuda.CUDAGraph()
        with pagewell.label("cache"):
            cache = full(1024, 1)
        with torch.cuda.graph(graph):
            cache[: 64 * MIB] = weights * 2
        pagewell.sleep(discard=["cache"])
        assert torch.cuda.memory_reserved() < 8 * MIB
        # The weights, the graph's temporary, and the scratch memory that stands in for the cache.
        assert 128 <= pagewell.snapshot()["usage"]["bytes_on_host"] // MIB <= 128 + 64
        pytest.raises(RuntimeError, empty, 1).match("asleep")
        pagewell.wake()
        graph.replay()
        assert holds(cache[: 64 * MIB], 6)
    """)


def test_tensors_go_to_a_spawned_child_which_is_on_pagewell_too(gpu, python):
    script = """
        import pagewell, torch, torch.multiprocessing as mp

        def child(queue):
            for value in range(3):
                tensor = queue.get()
                tensor.copy_(torch.full(tensor.shape, value + 7.0))
            del tensor
            torch.empty(1, device="cuda")
            assert (pagewell.usage().limit, pagewell.usage().misses > 0) == (1 << 30, True)

        if __name__ == "__main__":
            context = mp.get_context("spawn")
            queue = context.Queue()
            tensors = [torch.zeros(size).cuda() for size in (50, 60, 5 << 20)]
            process = context.Process(target=child, args=(queue,))
            process.start()
            for tensor in tensors:
                queue.put(tensor[3:])
            process.join()
            assert process.exitcode == 0
            seen = [it.cpu()[[2, 3, -1]].tolist() for it in tensors]
            assert seen == [[0, n, n] for n in (7, 8, 9)]
            del tensor, tensors
            torch.cuda.ipc_collect(), torch.cuda.empty_cache()
            assert torch.cuda.memory_reserved() == 0
    """
    python(script, "-m", "pagewell", "--config", "limit = '1GiB'")


def test_running_out_says_what_pytorch_would_and_names_the_fraction(on_torch):
    on_torch("""
        kept = empty(100)
        torch.cuda.set_per_process_memory_fraction(500 * MIB / pagewell.usage().capacity)
        text = str(pytest.raises(torch.OutOfMemoryError, empty, 450).value)
        print(text)
        assert text.startswith("CUDA out of memory. Tried to allocate 450.00 MiB. GPU 0 has a")
        assert "allowed; Of the allocated memory 100.00 MiB is allocated by PyTorch" in text
        assert "raise the memory fraction" in text
        pagewell.set_limit("480MiB")
        assert "raise `limit`" in str(pytest.raises(torch.OutOfMemoryError, empty, 450).value)
    """)


def test_a_sent_tensor_sleeps_and_is_reused_once_the_receiver_has_let_go(gpu, python):
    script = """
        import torch, pagewell
        def receive(pipe):
            while pipe.recv():
                tensor = pipe.recv()
                pipe.send(tensor[-1].item()), pipe.recv()
                del tensor
                pipe.send("dropped")
        def send(tensor):
            ours.send(True), ours.send(tensor)
            assert ours.recv() == 7
        if __name__ == "__main__":
            context = torch.multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            context.Process(target=receive, args=(theirs,), daemon=True).start()
            tensor = torch.full((1 << 30,), 7, dtype=torch.uint8, device="cuda")
            send(tensor), ours.send("drop"), ours.recv()
            pagewell.sleep()
            assert pagewell.usage().bytes_reserved == 0
            pagewell.wake()
            send(tensor)
            del tensor
            ours.send("drop"), ours.recv()
            again = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
            assert torch.cuda.memory_reserved() < 1.1 * (1 << 30)
    """
    python(script, "-m", "pagewell")


def test_the_program_reads_a_snapshot_with_no_warning(on_torch):
    on_torch("""
        import shutil, subprocess
        torch.cuda.memory._record_memory_history(stacks="python")
        kept = [empty(40) for _ in range(8)][::2], empty(300).numel()
        torch.cuda.memory._dump_snapshot("snapshot.pickle")
        beside = os.path.join(os.path.dirname(pagewell.__path__[0]), "bin")
        command = [shutil.which("pagewell", path=beside) or "pagewell", "replay", "snapshot.pickle"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert not done.stderr and "PyTorch reserved" not in done.stdout, done
    """)
