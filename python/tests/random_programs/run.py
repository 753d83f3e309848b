"""Runs random programs, and prints a line for each: its seed, and a digest of its results.

Usage: python [-m pagewell] run.py torch|cupy FIRST_SEED COUNT
"""

import gc
import hashlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from gate import Gate, Stuck
from generate import SAMPLES, program
from libraries import CuPy, PyTorch

# Streams that share one of the driver's queues would wait behind each other's gates.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"


class Runner:
    """Runs one strand. Each operation is a method, and runs with its stream current."""

    # The libraries can neither capture twice at once, nor empty their caches meanwhile.
    capturing = threading.Lock()

    def __init__(self, library, gate, strand, is_first):
        self.library, self.gate, self.strand = library, gate, strand
        self.streams = [library.stream(is_first and at == 0, at == 3) for at in strand.streams]
        self.arrays, self.graphs = {}, {}
        self.log = library.full((strand.samples + 1, SAMPLES), 0)

    def run(self):
        for name, stream, *arguments in self.strand.operations:
            with self.library.on(self.streams[stream]):
                getattr(self, name)(self.streams[stream], *arguments)

    def results(self):
        return [self.log, *(self.arrays[name][::997] for name in sorted(self.arrays))]

    def allocate(self, _stream, name, words, value):
        self.arrays[name] = self.library.full((words,), value)

    def mix(self, _stream, to, source):
        words = min(len(self.arrays[to]), len(self.arrays[source]))
        part = self.arrays[to][:words]
        part += self.arrays[source][:words]

    def sample(self, _stream, name, row):
        array = self.arrays[name]
        self.library.copy(self.log[row], array[:: len(array) // SAMPLES][:SAMPLES])

    def wait(self, stream, other):
        self.library.wait(stream, self.streams[other])

    def record_stream(self, stream, name):
        # PyTorch's allocator forgets a use that is recorded while any thread captures.
        with self.capturing:
            self.arrays[name].record_stream(stream)

    def free(self, _stream, name):
        del self.arrays[name]

    def delay(self, _stream, milliseconds):
        self.library.delay(milliseconds)

    def synchronise(self, stream):
        while not self.library.is_done(stream):
            time.sleep(0.0002)

    def empty_cache(self, _stream):
        with self.capturing:
            self.library.empty_cache()

    def close_gate(self, stream):
        self.gate.close(self.library.handle(stream))

    def open_gate(self, _stream):
        self.gate.let_go()

    def capture(self, stream, output, source, scratch):
        with self.capturing:
            made = self.library.capture(stream, self.arrays[source])
        self.graphs[output], self.arrays[scratch], self.arrays[output] = made

    def replay(self, _stream, output):
        with self.capturing:
            self.library.replay(self.graphs[output])

    def destroy(self, _stream, output):
        with self.capturing:
            del self.graphs[output]


def run(library, gate, threads, chosen):
    if chosen.limit:
        gc.collect()
        library.empty_cache()
    runners = [Runner(library, gate, it, at == 0) for at, it in enumerate(chosen.strands)]
    library.synchronise()
    library.set_limit(chosen.limit)
    failures = [done.exception() for done in [threads.submit(it.run) for it in runners]]
    library.set_limit(None)
    library.synchronise()
    for failure in filter(None, failures):
        if not isinstance(failure, Stuck | library.out_of_memory):
            raise failure
        return "deadlock" if isinstance(failure, Stuck) else "out of memory"
    results = (library.to_bytes(array) for runner in runners for array in runner.results())
    return hashlib.sha256(b"".join(results)).hexdigest()[:16]


def load_kernels(library):
    """Loading a kernel waits for every stream, and so must not happen behind a gate."""
    for words in (64, 4097, 1 << 22):
        array, row = library.full((words,), 0), library.full((SAMPLES,), 1)
        library.full((words,), 1)
        for source in (array[:SAMPLES], array[:: words // SAMPLES][:SAMPLES]):
            library.copy(row, source)
        array += array + 1
    library.delay(0)


def main(name, first, count):
    library = {"torch": PyTorch, "cupy": CuPy}[name]()
    load_kernels(library)
    # While any graph lives, PyTorch keeps two tensors for its random numbers. Otherwise a program
    # would allocate and free those unawares.
    with library.on(stream := library.stream(False, False)):
        _lasting = library.capture(stream, library.full((SAMPLES,), 0))
    gate = Gate()
    gc.freeze()
    with ThreadPoolExecutor(3, initializer=library.synchronise) as threads:
        # No thread may start, and so wait for the device, while another captures.
        started = threading.Barrier(3)
        list(threads.map(lambda _: started.wait(), range(3)))
        for seed in range(int(first), int(first) + int(count)):
            print(seed, run(library, gate, threads, program(name, seed)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
