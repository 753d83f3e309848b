"""Tensors in host memory: during a sleep, after a spill, and after an offload."""

import pytest

SPILL = {"PAGEWELL_CONFIG": "spill.toml"}


@pytest.fixture(autouse=True)
def configuration(tmp_path):
    (tmp_path / "spill.toml").write_text('limit = "512MiB"\nspill = "2GiB"')


def test_the_calls_and_the_counters_reach_the_library(on_mock):
    output = on_mock("""
        from pagewell._native import api, manager
        os.environ["MOCK_CAN_MAP"] = "1"
        pagewell._config.configure({"limit": "64MiB", "spill": "64MiB"})
        def make(mib, label):
            pointer = c_void_p()
            with pagewell.label(label):
                api.alloc(manager(0), mib * MIB, None, pointer)
            return ctypes.memset(pointer, mib, mib * MIB), mib
        made = [make(48, "state"), make(32, "batch"), make(16, "batch")]
        assert pagewell.usage(0).bytes_spilled == 32 * MIB and "spilled" in pagewell.summary(0)
        assert pagewell.offload(["state"], 0) == 48 * MIB
        assert pagewell.restore(0) == 48 * MIB
        assert all(ctypes.string_at(at, mib * MIB) == bytes([mib]) * mib * MIB for at, mib in made)
        with pytest.raises(pagewell.ConfigError, match="list of labels"):
            pagewell.offload("state", 0)
    """)
    assert output.count("has spilled to host memory") == 1


def test_a_tensor_that_is_touched_during_a_sleep_loses_nothing(on_torch):
    on_torch("""
        weights = full(64, 1)
        with pagewell.label("cache"):
            cache = full(300, 2)
        weights.add_(0)
        pagewell.sleep(discard=["cache"])
        weights.add_(1), cache.add_(1)
        assert weights[:4].tolist() == [2] * 4
        weights.add_(1)
        pagewell.wake()
        assert holds(weights, 3)
    """)


def test_training_beyond_the_limit_gives_the_same_losses(on_torch):
    script = """
        def train():
            torch.manual_seed(0)
            layers = [torch.nn.Linear(2048, 2048, device="cuda") for _ in range(6)]
            model = torch.nn.Sequential(*layers)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for rows in [256, 8192, 256]:
                loss = model(torch.randn(rows, 2048, device="cuda")).square().mean()
                loss.backward()
                with pagewell.label("optimizer"):
                    optimizer.step()
                optimizer.zero_grad()
                yield loss.item()
        spilled = list(train())
        assert pagewell.usage().peak_bytes_spilled > 100 * MIB
        pagewell.set_limit(None)
        moved = [(loss, pagewell.offload(["optimizer"])) for loss in train()]
        assert moved[0][1] > 128 * MIB
        assert spilled == [loss for loss, _ in moved] == list(train())
    """
    assert on_torch(script, env=SPILL).count("has spilled to host memory") == 1


def test_other_libraries_take_a_spilled_tensor_as_a_cuda_tensor(on_torch):
    script = """
        import cupy, triton, triton.language as tl
        from multiprocessing.reduction import ForkingPickler
        @triton.jit
        def increment(to):
            tl.store(to + tl.arange(0, 128), tl.load(to + tl.arange(0, 128)) + 1)
        _all, spilled = empty(512), full(64, 1)
        assert pagewell.usage().bytes_spilled >= 64 * MIB
        increment[(1,)](spilled)
        torch.from_dlpack(spilled).add_(1)
        torch.as_tensor(cupy.from_dlpack(spilled), device="cuda").add_(1)
        cupy.asarray(spilled)[:] += 1
        assert spilled.clone()[126:130].tolist() == [5, 5, 4, 4]
        assert ForkingPickler.dumps(spilled)
    """
    on_torch(script, env=SPILL)


def test_a_wake_with_no_room_raises_pytorchs_error_too(on_mock):
    on_mock("""
        import pickle, sys, types
        from pagewell._native import api, manager
        os.environ["MOCK_CAN_MAP"] = "1"
        class Theirs(RuntimeError): pass
        sys.modules["torch"] = types.SimpleNamespace(OutOfMemoryError=Theirs)
        api.alloc(manager(0), 8 * MIB, None, c_void_p())
        pagewell.sleep(0)
        variable("failure").value = 2
        error = pytest.raises(Theirs, pagewell.wake, 0).value
        assert isinstance(pickle.loads(pickle.dumps(error)), pagewell.OutOfMemoryError)
        assert isinstance(error, pagewell.OutOfMemoryError) and "still asleep" in str(error)
    """)
