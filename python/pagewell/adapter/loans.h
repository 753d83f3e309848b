// The segments that pagewell lends to the private pools of PyTorch's allocator.
//
// `torch.compile` saves and restores the blocks of its pool, which is that allocator's own business. So
// the blocks stay with it, and only the segments that it cuts them from are pagewell's. They count
// towards the limit, and they sleep.

#pragma once

#include <map>
#include <mutex>

#include "library.h"

namespace pagewell {

class Loans {
 public:
  // Sums over the segments, in the order of PyTorch's `StatType`.
  struct Totals {
    int64_t bytes[3], count[3];
  };

  explicit Loans(pagewell_manager *manager) : manager_(manager) {}

  // Whether this thread is within `lend`, and pagewell's explanation if its last one found no room.
  static inline thread_local bool is_lending = false;
  static inline thread_local std::string refusal;

  // Returns null if there is no room.
  void *lend(size_t size) {
    void *segment;
    is_lending = true;
    pagewell_status status = pagewell_internal_alloc_idle(manager_, size, &segment);
    is_lending = false;
    refusal = is_lack_of_memory(status) ? pagewell_last_error() : "";
    if (!refusal.empty()) return nullptr;
    check(status);
    std::lock_guard lock(mutex_);
    sizes_[segment] = size;
    for (int type : {0, type_of(size)}) totals_.bytes[type] += size, totals_.count[type]++;
    return segment;
  }

  // Forgets a segment, which the caller then frees.
  void end(void *segment) {
    std::lock_guard lock(mutex_);
    int64_t size = sizes_.extract(segment).mapped();
    for (int type : {0, type_of(size)}) totals_.bytes[type] -= size, totals_.count[type]--;
  }

  // The start of the segment that `pointer` lies in, or null.
  void *around(void *pointer) {
    std::lock_guard lock(mutex_);
    auto above = sizes_.upper_bound(pointer);
    if (above == sizes_.begin()) return nullptr;
    auto [start, size] = *std::prev(above);
    return pointer < static_cast<char *>(start) + size ? start : nullptr;
  }

  Totals totals() {
    std::lock_guard lock(mutex_);
    return totals_;
  }

 private:
  // PyTorch's segments for small blocks are the only ones of this size.
  static int type_of(size_t size) { return size == 2 * kSmall ? 1 : 2; }

  pagewell_manager *const manager_;
  std::mutex mutex_;
  std::map<void *, size_t> sizes_;
  Totals totals_ = {};
};

}  // namespace pagewell
