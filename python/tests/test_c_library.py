"""The C library: on host memory, on a mock of the driver, and on a GPU."""


def test_statistics_open_no_context(on_mock):
    on_mock("""
        assert pagewell.usage(0).capacity == 1 << 32 and pagewell.summary(0)
        pagewell.snapshot(0), pagewell.reset_peaks(0), pagewell.trim(0)
        pagewell.set_limit("50%", 0)
        assert variable("opened").value == 0
        Manager("shared", 0).allocate(1)
        assert variable("opened").value == 1
    """)


def test_every_error_that_ends_cuda_is_a_lost_device(on_mock):
    on_mock("""
        manager = Manager("create_cuda", 0, None)
        fatal = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911]
        for code in [*fatal, 1, 801]:
            variable("failure").value = code
            with pytest.raises(Failed) as raised:
                manager.allocate(MIB)
            assert ("device was lost" in str(raised.value)) == (code in fatal), raised.value
    """)


def test_an_old_driver_is_synchronised_with_no_lock_held_and_before_reuse(on_mock):
    on_mock("""
        manager, answered = Manager("create_cuda", 0, b"limit = '8MiB'"), []
        @ctypes.CFUNCTYPE(None)
        def ask_from_another_thread():
            thread = threading.Thread(target=manager.reserved_and_asleep, daemon=True)
            thread.start(), thread.join(10)
            answered.append(not thread.is_alive())
        hook = variable("on_synchronise", c_void_p)
        hook.value = ctypes.cast(ask_from_another_thread, c_void_p).value
        stream = new_stream()
        old = manager.allocate(8 * MIB, stream)
        driver.cuMemsetD8Async(old, 7, c_size_t(1), stream)
        manager.free(old)
        new = manager.allocate(8 * MIB)
        assert answered and all(answered) and driver.cuStreamQuery(stream) == 0
        manager.free(new)
        hook.value = None
        for _ in range(5000):
            manager.free(manager.allocate(1, new_stream()))
        manager.allow_undeclared_uses()
        for _ in range(5000):
            manager.register_stream(stream)
            manager.free(manager.allocate(1, stream))
            manager.retire_stream(stream)
    """)


def test_a_stream_of_another_context_must_be_registered(on_mock):
    on_mock("""
        manager = Manager("create_cuda", 0, None)
        driver.cuCtxSetCurrent(c_void_p(0x1000))
        foreign, pointer = new_stream(), manager.allocate(8 * MIB)
        with pytest.raises(Failed, match="another device or context"):
            manager.use_on_stream(pointer, foreign)
        manager.register_stream(foreign), manager.use_on_stream(pointer, foreign)
        driver.cuMemsetD8Async(pointer, 7, c_size_t(1), foreign)
        manager.free(pointer), manager.trim()
        assert driver.cuStreamQuery(foreign) == 0 and manager.reserved_and_asleep() == (0, 0)
    """)


def test_a_free_on_a_stream_follows_that_streams_work_and_waits_for_none(on_mock):
    on_mock("""
        manager, stream = Manager("create_cuda", 0, None), new_stream()
        old = manager.allocate(8 * MIB)
        driver.cuMemsetD8Async(old, 7, c_size_t(1), stream)
        manager.free_on_stream(old, stream)
        assert manager.allocate(8 * MIB).value != old.value and driver.cuStreamQuery(stream) != 0
        driver.cuStreamSynchronize(stream)
        assert manager.allocate(8 * MIB).value == old.value
        pytest.raises(Failed, manager.free_on_stream, c_void_p(8), stream).match("not a live")
    """)


def test_what_an_unregistered_stream_has_used_comes_back_after_its_next_call(on_mock):
    on_mock("""
        manager, streams = Manager("create_cuda", 0, None), [new_stream(), new_stream()]
        for turn in range(40):
            pointer = manager.allocate(64 * MIB, streams[0])
            manager.use_on_stream(pointer, streams[1]), manager.free(pointer)
        assert manager.reserved_and_asleep()[0] <= 256 * MIB
    """)


def test_the_ranges_of_a_snapshot_have_every_byte_once(on_mock):
    on_mock("""
        import random
        manager, draw, live = Manager("create_cuda", 0, None), random.Random(0), {}
        streams, ranges, LIVE = [None, new_stream()], [], 1
        @ctypes.CFUNCTYPE(None, c_void_p, c_uint64, c_uint64, c_int32, ctypes.c_bool)
        def visit(user, address, size, state, is_small): ranges.append((address, size, state))
        for _ in range(600):
            stream = draw.choice(streams)
            if draw.random() < len(live) / 24:
                del live[address := draw.choice(list(live))]
                manager.free(c_void_p(address))
            else:
                size = draw.randint(1, draw.choice([MIB, 8 * MIB, 130 * MIB]))
                live[(pointer := manager.allocate(size, stream)).value] = size
                driver.cuMemsetD8Async(pointer, 7, c_size_t(1), stream)
            if draw.random() < 0.2:
                driver.cuCtxSynchronize()
            ranges.clear(), manager.internal_visit_ranges(visit, None), ranges.sort()
            assert sum(size for _, size, _ in ranges) == manager.reserved_and_asleep()[0]
            assert all(a + size <= b for (a, size, _), (b, _, _) in zip(ranges, ranges[1:]))
            shown = {address: size for address, size, state in ranges if state == LIVE}
            assert shown.keys() == live.keys() and all(shown[at] >= live[at] for at in live)
    """)


def test_graphs_share_a_pool_by_its_number(on_mock):
    on_mock("""
        manager, stream = Manager("create_cuda", 0, None), new_stream()
        manager.register_stream(stream)
        with pytest.raises(Failed, match="not being captured"):
            manager.capture_into_pool(stream, c_uint64(1))
        def capture(pool):
            driver.cuStreamBeginCapture_v2(stream)
            early = manager.allocate(8 * MIB, stream)
            manager.capture_into_pool(stream, c_uint64(pool))
            manager.free(early)
            manager.free(temporary := manager.allocate(8 * MIB, stream))
            driver.cuStreamEndCapture(stream, byref(c_void_p()))
            manager.trim()
            return early.value, temporary.value
        (a, first), (b, other), (c, again) = capture(1), capture(2), capture(1)
        assert first == again and len({a, b, c, first, other}) == 5
    """)


def test_host_memory_sleeps_and_keeps_what_is_chosen(run):
    run("""
        manager = Manager("create_host", None)
        pointers = [manager.allocate(4 * MIB, persistent=persistent) for persistent in (0, 1)]
        for pointer in pointers: ctypes.memset(pointer, 7, 4 * MIB)
        Keep = ctypes.CFUNCTYPE(c_int32, c_void_p, c_uint64, c_char_p)
        manager.sleep(Keep(lambda _, persistent, label: persistent), None)
        assert manager.reserved_and_asleep() == (0, 8 * MIB)
        with pytest.raises(Failed, match="10.*asleep"):
            manager.allocate(1)
        manager.wake()
        assert [ctypes.string_at(pointer, 4 * MIB).count(7) for pointer in pointers] == [0, 4 * MIB]
    """)


def test_host_memory_is_shared_with_another_process(run):
    run("""
        near, far = socket.socketpair()
        if os.fork() == 0:
            manager, pointer, size = Manager("create_host", None), c_void_p(), c_size_t()
            manager.open_shared(far.fileno(), None, byref(pointer), byref(size))
            far.send(b"%d" % ctypes.string_at(pointer, size.value).count(7))
            manager.free(pointer), os._exit(0)
        far.close()
        manager, share = Manager("create_host", None), c_uint64()
        ctypes.memset(pointer := manager.allocate(5 * MIB, shareable=1), 7, 5 * MIB)
        manager.share(pointer, near.fileno(), byref(share))
        manager.free(pointer), manager.trim()
        assert int(near.recv(99)) == 5 * MIB and os.wait()[1] == 0
        manager.end_share(share), manager.trim()
        assert manager.reserved_and_asleep() == (0, 0)
        pytest.raises(Failed, manager.end_share, share)
        pytest.raises(Failed, manager.share, pointer, -1, byref(share))
    """)


def test_auto_serves_six_of_500_mib_under_a_limit_on_addresses(run):
    run("""
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (6_000_000 << 10, resource.RLIM_INFINITY))
        manager, text = Manager("create_host", None), c_char_p()
        live = [manager.allocate(500 * MIB) for _ in range(6)]
        manager.summary(byref(text))
        assert b"went on without mapping" in text.value
    """)


def test_shared_graphs_run_after_a_sleep_on_a_gpu(gpu, run):
    run("""
        from cupy.cuda import Stream, runtime
        manager, stream, graphs = Manager("shared", 0), Stream(non_blocking=True), []
        raw = c_void_p(stream.ptr)
        manager.register_stream(raw), manager.grant_peer_access(0)
        weights, output = (manager.allocate(4 * MIB, raw, persistent=1).value for _ in "wo")
        runtime.memsetAsync(weights, 7, 4 * MIB, stream.ptr)
        for mib in [64, 32, 16]:
            stream.begin_capture()
            manager.capture_into_pool(raw, c_uint64(1))
            temporary = manager.allocate(mib * MIB, raw)
            runtime.memcpyAsync(temporary.value, weights, mib, runtime.memcpyDefault, stream.ptr)
            runtime.memcpyAsync(output, temporary.value, mib, runtime.memcpyDefault, stream.ptr)
            manager.free(temporary)
            graphs.append((mib, stream.end_capture()))
        manager.sleep(None, None)
        assert manager.reserved_and_asleep() == (0, 72 * MIB)
        manager.wake()
        for mib, graph in graphs:
            runtime.memsetAsync(output, 0, 64, stream.ptr)
            graph.launch(stream), stream.synchronize()
            seen = ctypes.create_string_buffer(64)
            runtime.memcpy(ctypes.addressof(seen), output, 64, runtime.memcpyDefault)
            assert seen.raw.count(7) == mib
    """)
