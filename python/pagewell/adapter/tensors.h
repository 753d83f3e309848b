// The life of an allocation: which allocator serves it, what happens when both fail, and its free.

#pragma once

#include <c10/core/impl/GPUTrace.h>

#include <memory>
#include <optional>

#include "device.h"
#include "failure.h"
#include "history.h"
#include "ipc.h"

namespace pagewell {

class Tensors {
  using Entry = torch_api::TraceEntry;
  using Level = torch_api::RecordContext;

 public:
  Device &add_device() { return *devices.emplace_back(std::make_unique<Device>(devices.size(), mutex_)); }

  Device &device(DeviceIndex index) {
    TORCH_CHECK(index >= 0 && size_t(index) < devices.size(), "Invalid device argument ", int(index), ": did you call init?");
    return *devices[index];
  }

  void *allocate(Device &device, size_t size, cudaStream_t stream) {
    Route route = device.pools.route(stream);
    if (route.is_native) return allocate_natively(device, size, stream, route.borrows);
    // PyTorch's allocator does this at each miss.
    if (size > kSmall && ipc.has_offers()) collect_sent_tensors();
    void *pointer;
    pagewell_status status = pagewell_alloc(device.manager, size, stream, &pointer);
    if (is_lack_of_memory(status)) {
      make_room_for_pagewell(device);
      status = pagewell_alloc(device.manager, size, stream, &pointer);
    }
    if (is_lack_of_memory(status) && !device.pools.any_serves_others()) {
      std::string explanation = pagewell_last_error();
      fail(device, size, stream, [&](const Shortage &shortage) { return shortage.message(explanation); });
    }
    // pagewell refuses a stream that is being captured and is not registered.
    if (is_lack_of_memory(status) || status == PAGEWELL_INVALID_STATE) return allocate_natively(device, size, stream);
    check(status);

    std::unique_ptr<Block> block(new Block{size, stream, device.index, route.pool, history.gather(Level::STATE)});
    history.record(Entry::ALLOC, address(pointer), *block, block->context);
    put(device, pointer, std::move(block));
    report(device, pointer, size, 1);
    return pointer;
  }

  // `otherwise` frees a pointer that is not pagewell's.
  void free(void *pointer, c10::DeleterFnPtr otherwise) {
    if (!pointer) return;
    std::unique_ptr<Block> block = take(pointer);
    if (!block) {
      otherwise(pointer);
      return observe_native();
    }
    Device &owner = device(block->device);
    Context context = history.gather(Level::ALL);
    for (auto action : {Entry::FREE_REQUESTED, Entry::FREE_COMPLETED}) {
      history.record(action, address(pointer), *block, context ? context : block->context);
    }
    report(owner, pointer, block->requested, -1);
    if (block->shared) ipc.withdraw(pointer);
    for (auto stream : block->foreign_streams) owner.hold_for(pointer, stream);
    if (block->is_workspace) return owner.pools.workspaces.free(pointer);
    block->outlives_graphs ? owner.park(pointer) : warn(pagewell_free(owner.manager, pointer));
  }

  // Ends a bracket. If it was a capture, the workspaces that the graph may use are kept for it.
  void end_bracket(Device &device, MempoolId_t pool) {
    uint64_t group = device.pools.end(pool);
    if (!group) return;
    visit_workspaces([&](void *pointer) {
      bool is_here = false;
      with_block(pointer, [&](Block &block) {
        // Each stream has workspaces of its own, and the default stream cannot be captured.
        is_here = block.device == device.index && block.stream != nullptr;
        block.is_workspace |= is_here;
      });
      if (is_here) device.pools.workspaces.keep(pointer, group);
    });
  }

  // Returns false if the allocation is not pagewell's.
  bool use_on(void *pointer, c10::cuda::CUDAStream stream) {
    DeviceIndex index = 0;
    if (!with_block(pointer, [&](Block &block) { index = block.device; })) return false;
    Device &owner = device(index);
    if (!owner.introduce(stream) && stream.device_index() != index) {
      return with_block(pointer, [&](Block &block) {
        auto &streams = block.foreign_streams;
        if (!std::count(streams.begin(), streams.end(), stream)) streams.push_back(stream);
      });
    }
    pagewell_status status = pagewell_use_on_stream(owner.manager, pointer, stream.stream());
    if (status == PAGEWELL_INVALID_STATE) return with_block(pointer, [](Block &block) { block.outlives_graphs = true; });
    check(status);
    return true;
  }

  // Calls `visit` on the block at `pointer`, under the lock. Returns false if there is no such
  // block.
  template <typename Visit>
  bool with_block(const void *pointer, Visit visit) {
    std::lock_guard lock(mutex_);
    Block *block = find(pointer);
    if (block) visit(*block);
    return block;
  }

  // Calls `visit`, under the lock, with a function that finds the block at an address.
  template <typename Visit>
  auto with_blocks(Visit visit) {
    std::lock_guard lock(mutex_);
    return visit([&](uint64_t address) -> const Block * { return find(reinterpret_cast<void *>(address)); });
  }

  // The device that has lent the segment which `pointer` lies in, or null.
  Device *lender_of(void *pointer) {
    auto found = std::ranges::find_if(devices, [&](auto &device) { return device->loans.around(pointer); });
    return found == devices.end() ? nullptr : found->get();
  }

  void observe_native() {
    for (auto &device : devices) {
      if (device->uses_native) device->observe_native();
    }
  }

  void add_observer(torch_api::OutOfMemoryObserver observer) {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  std::vector<std::unique_ptr<Device>> devices;
  History history;
  Ipc ipc;

 private:
  static size_t address(const void *pointer) { return reinterpret_cast<size_t>(pointer); }

  // Finds the block at `pointer` on any device. If `replacement` is given, it takes the block's
  // place. The caller holds the lock.
  Block *find(const void *pointer, void *const *replacement = nullptr) {
    for (auto &device : devices) {
      if (void *block = pagewell_internal_record(device->manager, pointer, replacement)) return static_cast<Block *>(block);
    }
    return nullptr;
  }

  void put(Device &device, void *pointer, std::unique_ptr<Block> block) {
    std::lock_guard lock(mutex_);
    device.statistics(lock).count(block->requested, 1);
    void *record = block.release();
    pagewell_internal_record(device.manager, pointer, &record);
  }

  std::unique_ptr<Block> take(void *pointer) {
    std::lock_guard lock(mutex_);
    void *none = nullptr;
    std::unique_ptr<Block> block(find(pointer, &none));
    if (block) devices[block->device]->statistics(lock).count(block->requested, -1);
    return block;
  }

  // What both allocators have allocated, and reserved.
  static std::pair<size_t, size_t> totals(Device &device) {
    uint64_t reserved = usage_of(device.manager).bytes_reserved;
    return device.with_statistics([&](Statistics &it) { return std::pair<size_t, size_t>(it.allocated(), it.native_reserved() + reserved); });
  }

  // Tells the profiler and the stream sanitizer. `sign` is 1 or -1.
  static void report(Device &device, void *pointer, size_t size, int sign) {
    if (c10::memoryProfilingEnabled()) {
      auto [allocated, reserved] = totals(device);
      c10::reportMemoryUsageToProfiler(pointer, sign * int64_t(rounded(size)), allocated, reserved, {c10::kCUDA, device.index});
    }
    if (const c10::impl::PyInterpreter *tracer = c10::impl::GPUTrace::get_trace()) {
      sign > 0 ? (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, address(pointer))
               : (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, address(pointer));
    }
  }

  // One of these callbacks frees the shared tensors that other processes have finished with.
  static void collect_sent_tensors() {
    auto *callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto &name : callbacks->Keys()) callbacks->Create(name)->Execute();
  }

  void make_room_for_pagewell(Device &device) {
    collect_sent_tensors();
    if (!device.uses_native || device.pools.is_capturing()) return;
    native->emptyCache();
    observe_native();
  }

  // A request that can spill never fails, so the cache of PyTorch's allocator must go before that.
  void make_room_before_spills(Device &device) {
    auto relieve = [](void *user) noexcept {
      auto [tensors, device] = *static_cast<std::pair<Tensors *, Device *> *>(user);
      // PyTorch's allocator is in the middle of a request then, and empties its cache by itself.
      if (Loans::is_lending) return;
      try {
        tensors->make_room_for_pagewell(*device);
      } catch (const std::exception &error) {
        std::fprintf(stderr, "pagewell: %s\n", error.what());
      }
    };
    pagewell_internal_on_pressure(device.manager, relieve, new std::pair(this, &device));
  }

  void *allocate_natively(Device &device, size_t size, cudaStream_t stream, bool is_for_loan = false) {
    if (!device.uses_native.exchange(true)) make_room_before_spills(device);
    for (bool is_last : {false, true}) {
      try {
        Loans::refusal.clear();
        device.limit_native(is_for_loan);
        void *pointer = native->raw_alloc_with_stream(size, stream);
        device.observe_native();
        return pointer;
      } catch (const c10::OutOfMemoryError &error) {
        device.observe_native();
        auto describe = [&, refusal = Loans::refusal](const Shortage &shortage) {
          return refusal.empty() ? error.what_without_backtrace() : shortage.message(refusal);
        };
        if (is_last) fail(device, size, stream, describe);
        device.trim();
      }
    }
    __builtin_unreachable();
  }

  template <typename Describe>
  [[noreturn]] void fail(Device &device, size_t size, cudaStream_t stream, Describe describe) {
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    auto [free, total] = native->getMemoryInfo(device.index);
    auto [allocated, reserved] = totals(device);
    device.with_statistics([](Statistics &it) { it.count_failure(); });
    Block wanted{size, stream, device.index, {0, 0}, history.gather(Level::STATE)};
    history.record(Entry::OOM, free, wanted, wanted.context);
    c10::reportOutOfMemoryToProfiler(size, allocated, reserved, {c10::kCUDA, device.index});
    std::unique_lock lock(mutex_);
    auto observers = observers_;
    lock.unlock();
    for (const auto &observer : observers) observer(device.index, rounded(size), device.fraction() * total, free);
    Shortage shortage{device.index, rounded(size), total, free, allocated, reserved, device.allowed(), device.is_fraction_tightest()};
    C10_THROW_ERROR(OutOfMemoryError, describe(shortage));
  }

  // It guards the blocks, the devices' statistics and the observers.
  std::mutex mutex_;
  std::vector<torch_api::OutOfMemoryObserver> observers_;
};

}  // namespace pagewell
