"""Sharing, forks, labels and sleep, through the C library and the package, on host memory."""

import textwrap

import pytest

SETUP = """
import ctypes, os, socket, pagewell, pytest
from ctypes import byref, c_size_t, c_uint64, c_void_p
from c_library import MIB, Failed, Manager
manager = Manager("create_host", None)
pagewell._sleep.manager_of = lambda device: manager.pointer
def filled():
    # With no options, as PyTorch and CuPy allocate.
    manager.alloc(c_size_t(2 * MIB), None, byref(pointer := c_void_p()))
    ctypes.memset(pointer, 7, 2 * MIB)
    return pointer
def is_intact(pointer): return ctypes.string_at(pointer, 2 * MIB).count(7) == 2 * MIB
"""


@pytest.fixture
def run(python):
    return lambda script: python(SETUP + textwrap.dedent(script))


def test_a_share_shows_its_allocation_and_nothing_else(run):
    run("""
        share, (near, far) = c_uint64(), socket.socketpair()
        def private():
            ctypes.memset(pointer := manager.allocate(32 * MIB), 9, 32 * MIB)
            return pointer
        with pytest.raises(Failed, match="option `shareable`"):
            manager.share(private(), near.fileno(), byref(share))
        ctypes.memset(shared := manager.allocate(2 * MIB - 5, shareable=1), 7, 2 * MIB - 5)
        manager.share(shared, near.fileno(), byref(share))
        near.close()
        files = []
        while (message := socket.recv_fds(far, 1 << 16, 64))[0]:
            files += message[1]
        manager.end_share(share), manager.free(shared), private()
        seen = b"".join(os.pread(file, os.fstat(file).st_size, 0) for file in files)
        assert files and len(seen) <= 4 * MIB and 9 not in seen
    """)


def test_a_forked_child_has_its_own_copy(run):
    run("""
        for size in (4096, 8 * MIB):
            ctypes.memset(pointer := manager.allocate(size), 7, size)
            if os.fork() == 0:
                sevens = ctypes.string_at(pointer, size).count(7)
                ctypes.memset(pointer, 8, size), os._exit(sevens != size)
            assert os.wait()[1] == 0 and ctypes.string_at(pointer, size).count(7) == size
    """)


def test_a_request_for_nothing_at_the_limit_takes_no_live_address(run):
    run("""
        manager = Manager("create_host", b"limit = '4MiB'")
        first = manager.allocate(4 * MIB)
        for size in (0, 4 * MIB):
            pytest.raises(Failed, manager.allocate, size).match("out of memory")
        manager.free(first)
        assert len({manager.allocate(0).value for _ in range(3)}) == 3
    """)


def test_options_without_their_last_field_are_read(run):
    run("""
        pointer, options = c_void_p(), (c_uint64 * 4)(4096, 0, 0, 77)
        manager.alloc_with(c_size_t(1), None, options, c_size_t(24), byref(pointer))
        assert pointer.value % 4096 == 0
        with pytest.raises(Failed, match="`shareable` is 77"):
            manager.alloc_with(c_size_t(1), None, options, c_size_t(32), byref(pointer))
    """)


def test_a_label_belongs_to_its_task_or_thread(run):
    run("""
        import asyncio
        made = {}
        async def task(name, turns):
            with pagewell.label(name):
                for _ in range(turns):
                    await asyncio.sleep(0)
                made[name] = filled()
                await asyncio.to_thread(lambda: made.update({f"thread of {name}": filled()}))
        async def bystander():
            await asyncio.sleep(0)
            made["bystander"] = filled()
        async def main():
            await asyncio.gather(task("cache", 2), task("other", 4), bystander())
        asyncio.run(main())
        with pagewell.label("cache"):
            with pagewell.label("inner"):
                made["inner"] = filled()
            made["outer"] = filled()
        made["afterwards"] = filled()
        pagewell.sleep(discard=["cache"]), pagewell.wake()
        assert len(made) == 8
        assert {name for name in made if not is_intact(made[name])} == {"cache", "outer"}
    """)


def test_an_interrupted_sleep_raises_and_loses_nothing(run):
    run("""
        import signal, time
        kept = [filled() for _ in range(4)]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 20e-6 + 5e-6 * attempt)
                pagewell.sleep(discard=["cache"])
                time.sleep(5)
            pagewell.wake()
            assert all(map(is_intact, kept))
    """)
