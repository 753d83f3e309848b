// PyTorch's allocator hooks, over the C library. It is C++ because PyTorch does not check for a null
// pointer: a failure has to be thrown. It needs no header or library of PyTorch's.

#include <pagewell.h>

#include <atomic>
#include <cstdio>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "out_of_memory.h"

namespace {

// The layout of PyTorch's `MempoolId_t`.
using PoolId = std::pair<unsigned long long, unsigned long long>;

// The graphs that share one of PyTorch's memory pools. Their memory is kept until all are released.
struct Pool {
  int graphs = 0;
  std::vector<uint64_t> groups;
};

struct State {
  std::shared_mutex mutex;
  std::set<std::pair<int, void *>> registered;
  // Streams that PyTorch did not make, which may be destroyed. Its own never are.
  std::set<void *> external;
  std::map<std::pair<int, PoolId>, Pool> pools;
};

// Never destroyed, because tensors are still freed while the process exits.
State &state() {
  static State *const instance = new State;
  return *instance;
}

void check(pagewell_status status) {
  if (status == PAGEWELL_OK) return;
  std::string message = std::string("pagewell: ") + pagewell_last_error();
  if (status == PAGEWELL_OUT_OF_MEMORY || status == PAGEWELL_TOO_LARGE) {
    // Libraries that retry with a smaller batch look for these words.
    throw_out_of_memory("CUDA out of memory. " + message);
  }
  throw std::runtime_error(message);
}

// For the hooks that are called from destructors.
void warn(pagewell_status status) noexcept {
  if (status != PAGEWELL_OK) std::fprintf(stderr, "pagewell: %s\n", pagewell_last_error());
}

pagewell_manager *manager(int device) {
  constexpr int kCached = 64;
  static std::atomic<pagewell_manager *> cache[kCached];
  bool cacheable = device >= 0 && device < kCached;
  pagewell_manager *found = cacheable ? cache[device].load() : nullptr;
  if (found) return found;
  check(pagewell_shared(device, &found));
  if (cacheable) cache[device] = found;
  return found;
}

void introduce(int device, void *stream) {
  if (!stream) return;
  State &s = state();
  auto known = [&] { return s.registered.count({device, stream}) || s.external.count(stream); };
  if (std::shared_lock<std::shared_mutex> lock(s.mutex); known()) return;
  std::unique_lock<std::shared_mutex> lock(s.mutex);
  if (known()) return;
  check(pagewell_register_stream(manager(device), stream));
  s.registered.insert({device, stream});
}

template <typename Visit>
void for_each_device(Visit visit) {
  for (int device = pagewell_next_shared_device(0); device >= 0;
       device = pagewell_next_shared_device(device + 1)) {
    visit(device);
  }
}

}  // namespace

extern "C" {

void *pagewell_torch_alloc(size_t size, int device, void *stream) {
  introduce(device, stream);
  void *pointer = nullptr;
  check(pagewell_alloc(manager(device), size, stream, &pointer));
  return pointer;
}

void pagewell_torch_free(void *pointer, size_t, int device, void *) noexcept {
  warn(pagewell_free(manager(device), pointer));
}

// PyTorch names no device, and also calls this for memory that it did not allocate.
void pagewell_torch_record_stream(void *pointer, void *stream) {
  for_each_device([&](int device) {
    if (!pagewell_owns(manager(device), pointer)) return;
    introduce(device, stream);
    check(pagewell_use_on_stream(manager(device), pointer, stream));
  });
}

void pagewell_torch_external_stream(void *stream) noexcept {
  std::unique_lock<std::shared_mutex> lock(state().mutex);
  state().external.insert(stream);
}

void pagewell_torch_empty_cache() {
  for_each_device([](int device) { check(pagewell_trim(manager(device))); });
}

void pagewell_torch_set_memory_fraction(double fraction, int device) {
  pagewell_usage usage;
  check(pagewell_get_usage(manager(device), &usage, sizeof usage));
  check(pagewell_set_limit(manager(device), static_cast<uint64_t>(fraction * usage.capacity)));
}

void pagewell_torch_begin_pool(int device, PoolId id, std::function<bool(void *)>) {
  uint64_t group;
  check(pagewell_begin_capture_group(manager(device), &group));
  std::unique_lock<std::shared_mutex> lock(state().mutex);
  Pool &pool = state().pools[{device, id}];
  pool.graphs++;
  pool.groups.push_back(group);
}

void pagewell_torch_end_pool(int device, PoolId id) noexcept {
  std::shared_lock<std::shared_mutex> lock(state().mutex);
  auto found = state().pools.find({device, id});
  if (found == state().pools.end()) return;
  for (uint64_t group : found->second.groups) warn(pagewell_end_capture_group(manager(device), group));
}

void pagewell_torch_release_pool(int device, PoolId id) noexcept {
  std::unique_lock<std::shared_mutex> lock(state().mutex);
  auto found = state().pools.find({device, id});
  if (found == state().pools.end() || --found->second.graphs > 0) return;
  for (uint64_t group : found->second.groups) warn(pagewell_release_capture_group(manager(device), group));
  state().pools.erase(found);
}

}  // extern "C"
