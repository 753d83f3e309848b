// One device: pagewell's manager beside PyTorch's own allocator, under one memory fraction.

#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "pools.h"
#include "statistics.h"

namespace pagewell {

class Device {
 public:
  // The mutex `books` guards both the statistics and the caller's own records, so that an
  // allocation takes one lock for both.
  Device(DeviceIndex index, std::mutex &books) : index(index), manager(shared_manager(index)), pools(manager), loans(manager), books_(books) {}

  // Registers a stream that PyTorch created, since PyTorch never destroys those. Returns false for
  // an external stream that PyTorch only wraps, and for a default stream.
  bool introduce(c10::cuda::CUDAStream stream) {
    cudaStream_t raw = stream.stream();
    if (!raw || stream.id() == reinterpret_cast<c10::StreamId>(raw)) return false;
    static thread_local std::pair<Device *, cudaStream_t> last;
    if (last == std::pair(this, raw)) return true;
    check(pagewell_internal_register_permanently(manager, raw));
    last = {this, raw};
    return true;
  }

  // Keeps an allocation from reuse until the work queued so far on another device's stream is done.
  // The adapter makes a stream of its own wait for the foreign stream, and declares the use on its
  // own stream instead.
  void hold_for(void *pointer, c10::cuda::CUDAStream foreign) {
    c10::cuda::CUDAGuard guard(foreign.device_index());
    cudaEvent_t event;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    C10_CUDA_CHECK(cudaEventRecord(event, foreign.stream()));
    guard.set_index(index);
    std::call_once(has_stand_in_, [&] {
      C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stand_in_, cudaStreamNonBlocking));
      check(pagewell_register_stream(manager, stand_in_));
    });
    C10_CUDA_CHECK(cudaStreamWaitEvent(stand_in_, event, 0));
    C10_CUDA_CHECK(cudaEventDestroy(event));
    check(pagewell_use_on_stream(manager, pointer, stand_in_));
  }

  // Defers the free of an allocation until a trim finds that no graph is left.
  void park(void *pointer) {
    std::lock_guard lock(mutex_);
    parked_.push_back(pointer);
  }

  void trim() {
    std::vector<void *> due;
    if (std::lock_guard lock(mutex_); !pools.any_graph()) due.swap(parked_);
    if (!due.empty()) {
      c10::cuda::CUDAGuard guard(index);
      C10_CUDA_CHECK(cudaDeviceSynchronize());
    }
    for (void *pointer : due) warn(pagewell_free(manager, pointer));
    pools.workspaces.free_unused();
    check(pagewell_trim(manager));
    with_statistics([](Statistics &it) { it.count_trim(); });
  }

  template <typename Visit>
  std::invoke_result_t<Visit, Statistics &> with_statistics(Visit visit) {
    return visit(statistics(std::lock_guard(books_)));
  }

  // The caller must hold `books_`.
  Statistics &statistics(const std::lock_guard<std::mutex> &) { return statistics_; }

  pagewell_internal_counts counts() const {
    pagewell_internal_counts counts;
    check(pagewell_internal_figures(manager, &counts));
    return counts;
  }

  // Call it after anything that may have changed what PyTorch's allocator holds.
  void observe_native() {
    auto stats = native->getDeviceStats(index);
    auto lent = loans.totals();
    bool resized = with_statistics([&](Statistics &it) {
      int64_t before = it.native_reserved();
      it.observe_native(std::move(stats), lent);
      return before != it.native_reserved();
    });
    if (resized && allowed_ != PAGEWELL_UNLIMITED) limit_pagewell();
  }

  double fraction() const {
    pagewell_usage usage = usage_of(manager);
    uint64_t limit = allowed_ != PAGEWELL_UNLIMITED ? allowed_.load() : usage.limit;
    return limit == PAGEWELL_UNLIMITED ? 1.0 : double(limit) / usage.capacity;
  }

  uint64_t allowed() const { return allowed_; }

  bool is_fraction_tightest() {
    uint64_t theirs = with_statistics([](Statistics &it) { return it.native_reserved(); });
    return allowed_ != PAGEWELL_UNLIMITED && usage_of(manager).limit + theirs >= allowed_;
  }

  void set_fraction(double fraction) {
    native->setMemoryFraction(fraction, index);
    allowed_ = fraction * usage_of(manager).capacity;
    limit_pagewell();
  }

  // Limits PyTorch's allocator to the bytes that the fraction allows, minus those that pagewell
  // holds for other uses. pagewell's own limit bounds a request that will get a loan.
  void limit_native(bool is_for_loan) {
    if (allowed_ == PAGEWELL_UNLIMITED) return;
    pagewell_usage usage = usage_of(manager);
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    uint64_t ours = is_for_loan ? 0 : usage.bytes_reserved - std::min<uint64_t>(usage.bytes_reserved, loans.totals().bytes[0]);
    native->setMemoryFraction(double(allowed_ - std::min(allowed_.load(), ours)) / usage.capacity, index);
  }

  // The most that a request could get without failing, as far as can be told.
  size_t largest_request() {
    pagewell_usage usage = usage_of(manager);
    uint64_t kept = usage.bytes_reserved - std::min(usage.bytes_reserved, usage.bytes_cached);
    uint64_t room = usage.limit - std::min(usage.limit, kept);
    return std::min<uint64_t>(room, native->getMemoryInfo(index).first + usage.bytes_cached);
  }

  const DeviceIndex index;
  pagewell_manager *const manager;
  Pools pools;
  Loans loans;
  // Whether PyTorch's allocator has served a request on this device.
  std::atomic<bool> uses_native = false;

 private:
  static pagewell_manager *shared_manager(DeviceIndex index) {
    pagewell_manager *manager;
    check(pagewell_shared(index, &manager));
    check(pagewell_allow_undeclared_uses(manager));
    return manager;
  }

  void limit_pagewell() {
    uint64_t theirs = with_statistics([](Statistics &it) { return it.native_reserved(); });
    check(pagewell_internal_set_limit(manager, pagewell_internal_limit::pytorch, allowed_ - std::min(allowed_.load(), theirs)));
  }

  std::mutex &books_;
  Statistics statistics_;
  std::mutex mutex_;
  std::vector<void *> parked_;
  // The bytes that the memory fraction allows both allocators together.
  std::atomic<uint64_t> allowed_ = PAGEWELL_UNLIMITED;
  std::once_flag has_stand_in_;
  cudaStream_t stand_in_ = nullptr;
};

}  // namespace pagewell
