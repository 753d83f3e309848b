"""The CUDA graphs of `torch.compile`, whose pool borrows its segments from pagewell."""


def test_compiled_graphs_branch_sleep_and_give_the_same_answers(on_torch):
    on_torch("""
        def plain(x, w): return ((x @ w).relu() @ w).tanh()
        first = torch.compile(plain, mode="reduce-overhead")
        sine = torch.compile(lambda y: (y * 2).sin(), mode="reduce-overhead")
        cosine = torch.compile(lambda y: (y + 1).cos(), mode="reduce-overhead")
        x, w = torch.randn(8192, 2048, device="cuda"), torch.randn(2048, 2048, device="cuda") / 64
        # The second branch is recorded after a replay, which restores a checkpoint of the pool.
        @torch.no_grad()
        def answers():
            for last in [sine] * 3 + [cosine] * 3 + [sine]:
                torch.compiler.cudagraph_mark_step_begin()
                yield last(first(x, w)).double().sum().item()
        before = list(answers())
        assert before[0] == pytest.approx((plain(x, w) * 2).sin().double().sum().item(), rel=1e-3)
        assert before == [before[0]] * 3 + [before[3]] * 3 + [before[0]]

        segments, held = torch.cuda.memory_snapshot(), pagewell.usage().bytes_reserved
        assert sum(it["total_size"] for it in segments) == torch.cuda.memory_reserved() == held
        assert sum(it["total_size"] for it in segments if any(it["segment_pool_id"])) >= 128 * MIB
        pagewell.sleep()
        assert torch.cuda.memory_reserved() == 0
        pagewell.wake()
        assert list(answers()) == before

        del first, sine, cosine
        torch.compiler.reset(), gc.collect(), torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == pagewell.usage().bytes_reserved < held - 100 * MIB
    """)


def test_a_pool_that_borrows_is_within_the_fraction_and_has_no_label(on_torch):
    on_torch("""
        torch.cuda.set_per_process_memory_fraction(500 * MIB / pagewell.usage().capacity)
        empty(400)
        pool = torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
        with pagewell.label("cache"):
            inside = full(300, 7)
        pytest.raises(torch.OutOfMemoryError, empty, 250)
        torch._C._cuda_endAllocateToPool(0, pool)
        assert pagewell.usage().bytes_in_use >= 300 * MIB
        assert torch.cuda.max_memory_reserved() <= 500 * MIB
        pagewell.sleep(discard=["cache"]), pagewell.wake()
        assert inside.min() == 7
    """)
