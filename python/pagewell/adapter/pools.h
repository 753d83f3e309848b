// PyTorch's private pools on one device, and which allocator serves each.
//
// A *bracket* is the span from `beginAllocateToPool` to `endAllocateToPool`. It has a filter that
// picks the streams whose requests go to the pool. A pool that only graph captures use becomes one
// of pagewell's graph pools. PyTorch's allocator places the blocks of any other pool: in segments of
// its own for a `MemPool`, and otherwise in segments that pagewell lends it. PyTorch's allocator is
// told of every bracket either way.

#pragma once

#include <algorithm>
#include <map>
#include <mutex>

#include "workspaces.h"

namespace pagewell {

struct Route {
  bool is_native = false;
  MempoolId_t pool = {0, 0};
  bool borrows = false;
};

class Pools {
  struct Bracket {
    MempoolId_t id;
    std::function<bool(cudaStream_t)> filter;
    // pagewell's capture group, or zero if the bracket is not for a capture.
    uint64_t group;
  };

  struct Pool {
    int uses = 0;
    // The pool's number in pagewell, or zero until its first request is routed there.
    uint64_t number = 0;
    bool is_native = false;
    // PyTorch's allocator gets this pool's segments from pagewell.
    bool borrows = false;
    bool serves_others = false;
    // The capture groups that keep the graphs' memory until the pool's last use ends.
    std::vector<uint64_t> groups;
  };

 public:
  explicit Pools(pagewell_manager *manager) : workspaces(manager), manager_(manager) {}

  void add_native_use(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    pools_[id].uses++;
    pools_[id].is_native = true;
  }

  bool has(MempoolId_t wanted) {
    return any([&](MempoolId_t id, const Pool &) { return id == wanted; });
  }

  void begin(MempoolId_t id, std::function<bool(cudaStream_t)> filter, cudaStream_t current, bool borrows) {
    workspaces.free_unused();
    uint64_t group = 0;
    // A graph's filter accepts no stream until its capture has begun, so a filter that rejects the
    // current stream marks the bracket as a capture.
    if (!filter(current)) check(pagewell_begin_capture_group(manager_, &group));
    std::lock_guard lock(mutex_);
    Pool &pool = pools_[id];
    pool.uses++;
    pool.borrows |= borrows;
    pool.is_native |= group == 0;
    if (group) pool.groups.push_back(group);
    brackets_.push_back({id, std::move(filter), group});
    any_bracket_ = true;
  }

  // Returns the bracket's capture group, or zero.
  uint64_t end(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto last = std::find_if(brackets_.rbegin(), brackets_.rend(), [&](auto &it) { return it.id == id; });
    if (last == brackets_.rend()) return 0;
    uint64_t group = last->group;
    if (group) warn(pagewell_end_capture_group(manager_, group));
    brackets_.erase(std::next(last).base());
    any_bracket_ = !brackets_.empty();
    // A pool whose first bracket allocated nothing goes to PyTorch's allocator, because that is how
    // `torch.compile` starts its pool.
    if (auto pool = pools_.find(id); pool != pools_.end()) pool->second.is_native |= !pool->second.number;
    return group;
  }

  void release(MempoolId_t id) {
    std::unique_lock lock(mutex_);
    auto pool = pools_.find(id);
    if (pool == pools_.end() || --pool->second.uses > 0) return;
    for (uint64_t group : pool->second.groups) warn(pagewell_release_capture_group(manager_, group));
    // A capture that failed leaves its bracket open, and that bracket's group has just been
    // released.
    for (Bracket &bracket : brackets_) bracket.group = bracket.id == id ? 0 : bracket.group;
    std::vector<uint64_t> groups = std::move(pool->second.groups);
    pools_.erase(pool);
    lock.unlock();
    for (uint64_t group : groups) workspaces.forget(group);
  }

  // Decides which allocator serves a request. If the request goes to a graph pool, this also puts
  // the stream's capture into that pool.
  Route route(cudaStream_t stream) {
    if (!any_bracket_.load(std::memory_order_acquire)) return {};
    std::lock_guard lock(mutex_);
    auto last = std::find_if(brackets_.rbegin(), brackets_.rend(), [&](auto &it) { return it.filter(stream); });
    if (last == brackets_.rend()) return {};
    auto found = pools_.find(last->id);
    if (found == pools_.end()) return {true, last->id};
    if (found->second.is_native) return {true, last->id, found->second.borrows};
    uint64_t &number = found->second.number;
    if (!number) number = ++last_number_;
    // The call fails for an unregistered stream or a failed capture. PyTorch's allocator then
    // serves.
    return {pagewell_capture_into_pool(manager_, stream, number) != PAGEWELL_OK, last->id, found->second.borrows};
  }

  void set_serves_others(MempoolId_t id, bool serves) {
    std::lock_guard lock(mutex_);
    if (auto pool = pools_.find(id); pool != pools_.end()) pool->second.serves_others = serves;
  }

  // Whether a pool has offered its memory to requests that would otherwise fail.
  bool any_serves_others() {
    return any([](MempoolId_t, const Pool &pool) { return pool.serves_others; });
  }

  bool any_graph() {
    return any([](MempoolId_t, const Pool &pool) { return !pool.groups.empty(); });
  }

  bool is_graph_pool(MempoolId_t wanted) {
    return any([&](MempoolId_t id, const Pool &pool) { return id == wanted && pool.number; });
  }

  bool is_capturing() {
    std::lock_guard lock(mutex_);
    return std::any_of(brackets_.begin(), brackets_.end(), [](auto &it) { return it.group != 0; });
  }

  Workspaces workspaces;

 private:
  template <typename Test>
  bool any(Test test) {
    std::lock_guard lock(mutex_);
    return std::any_of(pools_.begin(), pools_.end(), [&](auto &it) { return test(it.first, it.second); });
  }

  pagewell_manager *const manager_;
  std::mutex mutex_;
  std::vector<Bracket> brackets_;
  std::atomic<bool> any_bracket_ = false;
  std::map<MempoolId_t, Pool> pools_;
  // Pool numbers start far above any that a program would itself pass to the C library.
  uint64_t last_number_ = uint64_t(1) << 63;
};

}  // namespace pagewell
