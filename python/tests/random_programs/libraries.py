"""The operations of a random program, in PyTorch and in CuPy. Arrays hold 32-bit integers."""

CYCLES_A_MILLISECOND = 1_500_000


class PyTorch:
    def __init__(self):
        import torch

        self.torch, self.cuda = torch, torch.cuda
        self.out_of_memory = torch.OutOfMemoryError
        self.synchronise, self.empty_cache = torch.cuda.synchronize, torch.cuda.empty_cache
        self.on = torch.cuda.stream

    def stream(self, is_default, _is_foreign):
        return self.cuda.default_stream() if is_default else self.cuda.Stream()

    def handle(self, stream):
        return stream.cuda_stream

    def is_done(self, stream):
        return stream.query()

    def wait(self, stream, other):
        stream.wait_event(other.record_event())

    def set_limit(self, limit):
        total = self.cuda.mem_get_info()[1]
        self.cuda.set_per_process_memory_fraction(limit / total if limit else 1.0)

    def full(self, shape, value):
        return self.torch.full(shape, value, dtype=self.torch.int32, device="cuda")

    def copy(self, to, source):
        to.copy_(source)

    def to_bytes(self, array):
        return array.cpu().numpy().tobytes()

    def delay(self, milliseconds):
        self.cuda._sleep(milliseconds * CYCLES_A_MILLISECOND)

    def capture(self, _stream, source):
        graph = self.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            scratch = (source + 1) + 2
            output = scratch + source
        finally:
            graph.capture_end()
        return graph, scratch, output

    def replay(self, graph):
        graph.replay()


class CuPy:
    def __init__(self):
        import cupy

        self.cupy, self.cuda = cupy, cupy.cuda
        self.out_of_memory = cupy.cuda.memory.OutOfMemoryError
        self.synchronise = cupy.cuda.runtime.deviceSynchronize
        self.empty_cache = cupy.get_default_memory_pool().free_all_blocks
        self.spin = cupy.RawKernel(
            """extern "C" __global__ void spin(long long cycles) {
                for (long long start = clock64(); clock64() - start < cycles;) {} }""",
            "spin",
        )

    def on(self, stream):
        return stream

    def stream(self, is_default, is_foreign):
        if is_default:
            return self.cuda.Stream.null
        stream = self.cuda.Stream(non_blocking=True)
        return self.cuda.Stream.from_external(stream) if is_foreign else stream

    def handle(self, stream):
        return stream.ptr

    def is_done(self, stream):
        return stream.done

    def wait(self, stream, other):
        stream.wait_event(other.record(self.cuda.Event(disable_timing=True)))

    def set_limit(self, limit):
        self.cupy.get_default_memory_pool().set_limit(size=limit or 0)

    def full(self, shape, value):
        return self.cupy.full(shape, value, "int32")

    def copy(self, to, source):
        self.cupy.positive(source, out=to)

    def to_bytes(self, array):
        return array.get().tobytes()

    def delay(self, milliseconds):
        self.spin((1,), (1,), (self.cupy.int64(milliseconds * CYCLES_A_MILLISECOND),))

    def capture(self, stream, source):
        stream.begin_capture()
        try:
            scratch = source + source
            output = scratch + source
        finally:
            graph = stream.end_capture()
        return graph, scratch, output

    def replay(self, graph):
        graph.launch()
