// peer_replay torch|async|raw TRACE...: replay traces through an installed CUDA allocator.
// Prints for each: peak reserved bytes in the first pass and in all, cold ms, warm ns per event, the
// 99.9th percentile in ns with the clock's own cost, and driver calls. What is not reported is zero.
#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda_runtime.h>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>
namespace cca = c10::cuda::CUDACachingAllocator;
// As in harness.rs: a slow allocator gets one warm pass, and is timed on the part that it got through.
constexpr int WARM_PASSES = 5;
constexpr double PATIENCE_NS = 1.5e9;
struct Event { bool alloc; unsigned id, stream; size_t bytes; };
static void ok(cudaError_t e) { if (e) { fprintf(stderr, "%s\n", cudaGetErrorString(e)); exit(1); } }
int main(int argc, char** argv) {
  std::string mode = argv[1];
  bool torch = mode.rfind("torch", 0) == 0, async = mode == "async";
  ok(cudaFree(0));
  if (torch) cca::init(1);
  std::vector<cudaStream_t> streams;
  for (int f = 2; f < argc; f++) {
    std::vector<Event> events; std::vector<Event> allocs; char line[200];
    FILE* in = fopen(argv[f], "r");
    while (fgets(line, sizeof line, in)) {
      Event e{};
      if (sscanf(line, "alloc,%u,%zu,%u", &e.id, &e.bytes, &e.stream) == 3) {
        while (streams.size() <= e.stream) ok(cudaStreamCreate(&streams.emplace_back()));
        e.alloc = true; allocs.push_back(e); events.push_back(e);
      } else if (sscanf(line, "free,%u", &e.id) == 1) {
        e = allocs[e.id]; e.alloc = false; events.push_back(e);
      }
    }
    cudaMemPool_t pool; cudaMemPoolProps props{}; uint64_t keep = UINT64_MAX;
    props.allocType = cudaMemAllocationTypePinned; props.location = {cudaMemLocationTypeDevice, 0};
    ok(cudaMemPoolCreate(&pool, &props));
    ok(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
    if (torch) { cca::resetPeakStats(0); cca::resetAccumulatedStats(0); }
    std::vector<void*> ptr(allocs.size());
    auto release = [&](const Event& e) {
      if (torch) cca::raw_delete(ptr[e.id]);
      else if (async) ok(cudaFreeAsync(ptr[e.id], streams[e.stream]));
      else ok(cudaFree(ptr[e.id]));
      ptr[e.id] = nullptr;
    };
    auto play = [&](const Event& e) {
      if (!e.alloc) release(e);
      else if (torch) ptr[e.id] = cca::raw_alloc_with_stream(e.bytes, streams[e.stream]);
      else if (async) ok(cudaMallocFromPoolAsync(&ptr[e.id], e.bytes, pool, streams[e.stream]));
      else ok(cudaMalloc(&ptr[e.id], e.bytes));
    };
    auto clear = [&] {
      for (auto& e : allocs) if (ptr[e.id]) release(e);
      ok(cudaDeviceSynchronize());
    };
    auto since = [](auto start) { return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count(); };
    auto peak_reserved = [&] {
      uint64_t bytes = torch ? cca::getDeviceStats(0).reserved_bytes[0].peak : 0;
      if (async) ok(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &bytes));
      return bytes;
    };
    // Plays events until they end or the time is up, and returns the mean ns of one. It reads the
    // clock only every 1,024 events, so that the reading does not show in the mean.
    auto pass = [&](double patience, auto each) {
      auto start = std::chrono::steady_clock::now();
      size_t played = 0;
      while (played < events.size() && (played % 1024 || since(start) < patience)) each(events[played++]);
      return since(start) / played;
    };
    double cold = pass(INFINITY, play) * events.size(), warm = INFINITY;
    uint64_t reserved = peak_reserved();
    long calls = 0;
    if (torch) {
      auto stats = cca::getDeviceStats(0);
      calls = stats.num_device_alloc + stats.num_device_free;
    }
    int passes = cold > PATIENCE_NS / 3 ? 1 : WARM_PASSES;
    // cudaMalloc has nothing to warm up, so its first pass gives its time.
    if (mode == "raw") { passes = 0; warm = cold / events.size(); }
    for (int done = 0; done < passes; done++) {
      clear();
      warm = std::min(warm, pass(PATIENCE_NS, play));
    }
    clear();
    std::vector<double> times;
    times.reserve(events.size());
    pass(PATIENCE_NS, [&](const Event& e) { auto t0 = std::chrono::steady_clock::now(); play(e); times.push_back(since(t0)); });
    std::sort(times.begin(), times.end());
    uint64_t at_last = passes == WARM_PASSES ? peak_reserved() : 0;
    clear();
    if (torch) cca::emptyCache();
    ok(cudaMemPoolDestroy(pool));
    printf("%lu %lu %.2f %.1f %.0f %ld\n", reserved, at_last, cold / 1e6, warm, times[times.size() * 999 / 1000], calls);
    fflush(stdout);
  }
}
