// The events that `_record_memory_history` keeps, and that trackers are shown.

#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

#include "library.h"

namespace pagewell {

class History {
  using Entry = torch_api::TraceEntry;
  using Level = torch_api::RecordContext;

 public:
  // What `torch.compile` is compiling on this thread, innermost last.
  static inline thread_local std::vector<std::string> compiling;

  void configure(bool enabled, torch_api::CreateContextFn gather, size_t most, Level when, bool clear,
                 std::vector<Entry::Action> skipped) {
    std::lock_guard lock(mutex_);
    skipped_ = std::move(skipped);
    if (clear || !enabled) entries_.clear();
    gather_ = gather;
    level_ = enabled && gather ? when : Level::NEVER;
    most_ = std::max<size_t>(most, 1);
    enabled_ = enabled;
    watched_ = enabled || !trackers_.empty();
  }

  void add_tracker(torch_api::AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
    watched_ = true;
  }

  // The caller's stack, if stacks are kept at `level`. This may take the GIL, so hold no other
  // lock.
  Context gather(Level level) const {
    if (level_.load(std::memory_order_relaxed) < level) return nullptr;
    auto function = gather_.load();
    return function ? function() : nullptr;
  }

  void record(Entry::Action action, size_t address, const Block &block, const Context &context,
              const std::string *note = nullptr) {
    if (!watched_.load(std::memory_order_relaxed)) return;
    Entry entry(action, block.device, address, block.requested, block.stream, block.pool,
                c10::getApproximateTime(), level_ >= Level::ALLOC ? context : nullptr,
                compiling.empty() ? "N/A" : compiling.back(), note ? *note : native->getUserMetadata());
    std::lock_guard lock(mutex_);
    for (const auto &tracker : trackers_) tracker(entry);
    if (!enabled_ || std::count(skipped_.begin(), skipped_.end(), action)) return;
    // Snapshots give times in microseconds since the Unix epoch.
    entry.time_.t_ = c10::getTime() / 1000;
    auto &entries = entries_[block.device];
    entries.push_back(std::move(entry));
    while (entries.size() > most_) entries.pop_front();
  }

  // Adds the events to those of PyTorch's allocator, which are listed by device.
  void merge_into(std::vector<std::vector<Entry>> &traces) {
    std::lock_guard lock(mutex_);
    for (const auto &[device, entries] : entries_) {
      if (size_t(device) >= traces.size()) continue;
      auto &trace = traces[device];
      trace.insert(trace.begin(), entries.begin(), entries.end());
      std::stable_sort(trace.begin(), trace.end(), [](auto &a, auto &b) { return a.time_.t_ < b.time_.t_; });
      trace.erase(trace.begin(), trace.end() - std::min(trace.size(), most_));
    }
  }

 private:
  // Recursive, because a tracker may allocate while the lock is held.
  std::recursive_mutex mutex_;
  std::atomic<bool> watched_ = false;
  std::atomic<Level> level_ = Level::NEVER;
  std::atomic<torch_api::CreateContextFn> gather_ = nullptr;
  bool enabled_ = false;
  size_t most_ = 1;
  std::vector<Entry::Action> skipped_;
  std::vector<torch_api::AllocatorTraceTracker> trackers_;
  std::map<DeviceIndex, std::deque<Entry>> entries_;
};

}  // namespace pagewell
