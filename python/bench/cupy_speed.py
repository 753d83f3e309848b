"""Times a small operation of CuPy's on pagewell and on CuPy's own pool, which take turns."""

import time

import cupy

import pagewell

TURNS, STEPS = 40, 1000


def seconds(count: int) -> float:
    array = cupy.ones(count, "float32")
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        array + array
    cupy.cuda.Device().synchronize()
    return time.perf_counter() - start


def main() -> None:
    own = cupy.cuda.MemoryPool().malloc
    pagewell.cupy.install()
    allocators = [own, cupy.cuda.get_allocator()]
    print("floats | us for a sum: CuPy's pool | pagewell | ratio")
    for count in (1000, 1 << 20):
        times: list[list[float]] = [[], []]
        for _ in range(1 + TURNS):
            for allocator, its_times in zip(allocators, times, strict=True):
                cupy.cuda.set_allocator(allocator)
                its_times.append(seconds(count))
        theirs, ours = (sum(each[1:]) / (TURNS * STEPS) * 1e6 for each in times)
        print(count, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.3f}", sep=" | ")


if __name__ == "__main__":
    main()
