"""Makes random programs that are correct on PyTorch's and CuPy's own allocators.

Those promise that freed memory is reused only by the stream that allocated it. A program here
orders every two uses of one array, and orders the uses of a freed array before that stream's next
allocation. It orders nothing else, so an allocator that does more with freed memory is found out.
"""

import random
from dataclasses import dataclass, field

MIB = 1 << 20
SAMPLES = 64


@dataclass
class Array:
    home: int
    words: int
    # A use is a stream, and the count of that stream's operations.
    write: tuple
    reads: list = field(default_factory=list)
    graphs: int = 0
    is_private: bool = False


@dataclass
class Program:
    """Each strand runs on a thread of its own, and has its own streams and arrays."""

    strands: list
    limit: int | None


class Strand:
    def __init__(self, dice, library, *, is_tight, is_alone):
        self.dice, self.is_torch, self.is_tight = dice, library == "torch", is_tight
        self.streams = range(dice.randint(2, 4))
        # For each stream, how much of every stream's work it is known to follow.
        self.clocks = [[0 for _ in self.streams] for _ in self.streams]
        self.owed = [[] for _ in self.streams]
        self.arrays, self.graphs, self.operations = {}, {}, []
        self.names = self.samples = self.peak = 0
        self.gate = None
        self.sizes = [int(2 ** dice.uniform(6, 23.5)) for _ in range(3)]
        self.sizes += [int(2 ** dice.uniform(18, 23.5)) for _ in range(3)]
        weights = {
            self.allocate: 8,
            self.mix: 8,
            self.sample: 3,
            self.free: 7,
            self.delay: 3,
            self.synchronise: 1,
            self.empty_cache: dice.choice([0, 0.5]),
            self.capture: dice.choice([0, 1]),
            self.replay: 2,
            self.destroy: 0.5,
            # The libraries' own `cudaFree` would wait for a stream behind a gate.
            self.move_gate: dice.choice([0, 1]) if is_alone and not is_tight else 0,
        }
        for step in dice.choices(list(weights), list(weights.values()), k=dice.randint(40, 140)):
            step()
        if self.gate:
            self.move_gate()

    def emit(self, *operation):
        self.operations.append(operation)

    def tick(self, stream):
        self.clocks[stream][stream] += 1
        return stream, self.clocks[stream][stream]

    def follows(self, stream, use):
        return self.clocks[stream][use[0]] >= use[1]

    def order(self, stream, uses):
        for use in uses:
            if not self.follows(stream, use):
                self.emit("wait", stream, use[0])
                self.clocks[stream] = list(map(max, self.clocks[stream], self.clocks[use[0]]))

    def use(self, stream, read=(), write=()):
        read, write = ([self.arrays[name] for name in names] for names in (read, write))
        self.order(stream, [array.write for array in read + write])
        self.order(stream, [use for array in write for use in array.reads])
        now = self.tick(stream)
        for array in read:
            array.reads.append(now)
        for array in write:
            array.write, array.reads = now, []

    def new_array(self, stream, words, is_private=False):
        self.names += 1
        if not is_private:
            self.order(stream, self.owed[stream])
        born = (stream, 0) if is_private else self.tick(stream)
        self.arrays[self.names] = Array(stream, words, born, is_private=is_private)
        self.peak = max(self.peak, sum(4 * array.words for array in self.arrays.values()))
        return self.names

    def any_stream(self):
        return self.dice.choice(self.streams)

    def allocate(self):
        stream, words = self.any_stream(), self.dice.choice(self.sizes)
        words += self.dice.choice([0, self.dice.randrange(words)]) // 2
        name = self.new_array(stream, words)
        self.emit("allocate", stream, name, words, self.dice.getrandbits(30))

    def mix(self):
        if len(self.arrays) >= 2:
            stream, (to, source) = self.any_stream(), self.dice.sample(list(self.arrays), 2)
            self.use(stream, read=[source], write=[to])
            self.emit("mix", stream, to, source)

    def sample(self, name=None):
        if self.arrays:
            stream, name = self.any_stream(), name or self.dice.choice(list(self.arrays))
            self.use(stream, read=[name])
            self.emit("sample", stream, name, self.samples)
            self.samples += 1

    def free(self):
        if names := [name for name, array in self.arrays.items() if not array.graphs]:
            self.drop(self.dice.choice(names))

    def drop(self, name):
        self.sample(name)
        array = self.arrays.pop(name)
        uses = [use for use in (array.write, *array.reads) if not self.follows(array.home, use)]
        way = self.dice.choice(["now", "later", "later", "record" if self.is_torch else "later"])
        if array.is_private:
            pass
        elif way == "now":
            self.order(array.home, uses)
        elif way == "later":
            # FSDP2 hands memory back in this way.
            self.owed[array.home] += uses
        else:
            for stream in sorted({stream for stream, _ in uses}):
                self.emit("record_stream", stream, name)
        self.emit("free", self.any_stream(), name)

    def delay(self):
        stream = self.any_stream()
        self.tick(stream)
        self.emit("delay", stream, self.dice.choice([1, 2, 6]))

    def synchronise(self):
        stream = self.any_stream()
        if not (self.gate and self.follows(stream, self.gate)):
            self.emit("synchronise", stream)

    def empty_cache(self):
        if not self.gate:
            self.emit("empty_cache", self.any_stream())

    def move_gate(self):
        """Holds a stream back until the host lets it go, which it does once the others are done."""
        if self.gate:
            for stream in self.streams:
                if not self.follows(stream, self.gate):
                    self.emit("synchronise", stream)
            self.emit("open_gate", self.gate[0])
            self.gate = None
        else:
            self.gate = self.tick(self.any_stream())
            self.emit("close_gate", self.gate[0])

    def capture(self):
        if self.gate or not self.arrays:
            return
        if self.is_tight:
            # Neither allocator can release anything during a capture.
            self.emit("empty_cache", 0)
        # The first stream may be the default one, which cannot be captured.
        stream, source = self.dice.choice(self.streams[1:]), self.dice.choice(list(self.arrays))
        words = self.arrays[source].words
        # The library may allocate on the stream, to prepare the capture.
        self.order(stream, self.owed[stream])
        # A graph of PyTorch's has memory of its own. One of CuPy's takes the stream's.
        scratch, output = (self.new_array(stream, words, self.is_torch) for _ in range(2))
        self.graphs[output] = source, scratch
        for name in (source, scratch, output):
            self.arrays[name].graphs += 1
        self.emit("capture", stream, output, source, scratch)
        self.replay(output)

    def replay(self, output=None):
        if self.graphs:
            stream, output = self.any_stream(), output or self.dice.choice(list(self.graphs))
            source, scratch = self.graphs[output]
            self.use(stream, read=[source], write=[scratch, output])
            self.emit("replay", stream, output)

    def destroy(self):
        if self.graphs and not self.gate:
            output = self.dice.choice(list(self.graphs))
            for name in (output, *self.graphs.pop(output)):
                self.arrays[name].graphs -= 1
            self.emit("destroy", self.any_stream(), output)


def program(library, seed):
    dice = random.Random(f"{library} {seed}")
    is_tight = dice.random() < 0.3
    count = 1 if is_tight else dice.choice([1, 1, 2, 3])
    strands = [Strand(dice, library, is_tight=is_tight, is_alone=count == 1) for _ in range(count)]
    return Program(strands, int(strands[0].peak * 1.4) + 48 * MIB if is_tight else None)
