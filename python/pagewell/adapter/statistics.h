// `memory_stats` for one device: pagewell's figures and those of PyTorch's own allocator, added up.

#pragma once

#include "loans.h"

namespace pagewell {

// The caller holds a lock.
class Statistics {
  using DeviceStats = c10::CachingDeviceAllocator::DeviceStats;
  using Stat = c10::CachingAllocator::Stat;
  using Field = c10::CachingAllocator::StatArray DeviceStats::*;

  // These fields are updated at each allocation and free, so their peaks are the true peaks of both
  // allocators together.
  static constexpr Field kCounted[] = {&DeviceStats::allocation, &DeviceStats::allocated_bytes,
                                       &DeviceStats::requested_bytes};

 public:
  // `sign` is 1 for an allocation, and -1 for a free.
  void count(size_t requested, int sign) {
    const int64_t amounts[] = {1, int64_t(rounded(requested)), int64_t(requested)};
    for (size_t type : {0, requested <= kSmall ? 1 : 2}) {
      for (size_t at = 0; at < 3; at++) {
        Stat &stat = (own_.*kCounted[at])[type];
        stat.current += sign * amounts[at];
        (sign > 0 ? stat.allocated : stat.freed) += amounts[at];
        stat.peak = std::max(stat.peak, stat.current + (native_.*kCounted[at])[type].current);
      }
    }
  }

  void count_failure() { failures_++; }
  void count_trim() { own_.num_sync_all_streams++; }

  // pagewell counts the segments that it has lent, so they are taken out of PyTorch's figures.
  void observe_native(DeviceStats stats, const Loans::Totals &lent) {
    for (size_t type = 0; type < 3; type++) {
      stats.reserved_bytes[type] = sample(native_.reserved_bytes[type], stats.reserved_bytes[type].current - lent.bytes[type]);
      stats.segment[type] = sample(native_.segment[type], stats.segment[type].current - lent.count[type]);
    }
    stats.num_device_alloc = stats.segment[0].allocated;
    stats.num_device_free = stats.segment[0].freed;
    native_ = std::move(stats);
    each_counted([](Stat &own, const Stat &theirs) {
      own.peak = std::max(own.peak, own.current + theirs.current);
    });
  }

  int64_t allocated() const { return own_.allocated_bytes[0].current + native_.allocated_bytes[0].current; }
  int64_t native_reserved() const { return native_.reserved_bytes[0].current; }

  DeviceStats read(const pagewell_internal_counts &now) {
    DeviceStats sum = native_;
    for (size_t type = 0; type < 3; type++) {
      for (Field field : kCounted) add_counted((sum.*field)[type], (own_.*field)[type]);
      add_counted(sum.active[type], own_.allocation[type]);
      add_counted(sum.active_bytes[type], own_.allocated_bytes[type]);
      const pagewell_internal_pool &pool = now.pools[type];
      add_sampled(sum.reserved_bytes[type], own_.reserved_bytes[type], pool.reserved, pool.peak_reserved);
      add_sampled(sum.segment[type], own_.segment[type], pool.pages, 0);
      add_sampled(sum.inactive_split_bytes[type], own_.inactive_split_bytes[type], pool.in_holes, 0);
    }
    // Replace PyTorch's count, which includes failures that a retry then recovered from.
    sum.num_ooms = failures_;
    sum.num_sync_all_streams += own_.num_sync_all_streams;
    sum.num_alloc_retries += now.reclaims - at_reset_.reclaims;
    sum.num_device_alloc += now.pages_created - at_reset_.pages_created;
    sum.num_device_free += now.pages_released - at_reset_.pages_released;
    return sum;
  }

  void reset_accumulated(const pagewell_internal_counts &now) {
    read(now);
    each([](Stat &stat) { stat.reset_accumulated(); });
    failures_ = own_.num_sync_all_streams = 0;
    at_reset_ = now;
  }

  void reset_peaks(const pagewell_internal_counts &now) {
    read(now);
    each([](Stat &stat) { stat.reset_peak(); });
    each_counted([](Stat &own, const Stat &theirs) { own.peak += theirs.current; });
  }

 private:
  static void add_flows(Stat &sum, const Stat &own) {
    sum.current += own.current;
    sum.allocated += own.allocated;
    sum.freed += own.freed;
  }

  static void add_counted(Stat &sum, const Stat &own) {
    add_flows(sum, own);
    sum.peak = std::max({sum.peak, own.peak, sum.current});
  }

  static const Stat &sample(Stat &stat, int64_t now) {
    now = std::max<int64_t>(now, 0);
    now >= stat.current ? stat.increase(now - stat.current) : stat.decrease(stat.current - now);
    return stat;
  }

  // Adds a figure that is only sampled when the statistics are read. Memory that came and went
  // between two reads is missed.
  static void add_sampled(Stat &sum, Stat &own, int64_t now, int64_t peak) {
    add_flows(sum, sample(own, now));
    sum.peak += std::max(own.peak, peak);
  }

  template <typename Visit>
  void each_counted(Visit visit) {
    for (Field field : kCounted) {
      for (size_t type = 0; type < 3; type++) visit((own_.*field)[type], (native_.*field)[type]);
    }
  }

  template <typename Visit>
  void each(Visit visit) {
    each_counted([&](Stat &own, const Stat &) { visit(own); });
    for (Field field : {&DeviceStats::reserved_bytes, &DeviceStats::segment, &DeviceStats::inactive_split_bytes}) {
      for (Stat &stat : own_.*field) visit(stat);
      for (Stat &stat : native_.*field) visit(stat);
    }
  }

  DeviceStats own_, native_;
  int64_t failures_ = 0;
  pagewell_internal_counts at_reset_ = {};
};

}  // namespace pagewell
