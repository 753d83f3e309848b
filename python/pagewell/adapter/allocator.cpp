// PyTorch's `CUDAAllocator`, over pagewell. It is compiled against the PyTorch that is installed.
//
// The build defines `HAS_name` for each virtual method in the installed header, because some
// methods exist only in some versions of PyTorch.

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/env.h>

#include <limits>

#include "segments.h"
#include "tensors.h"

namespace pagewell {
namespace {

// Never destroyed, because tensors are still freed while the process exits.
Tensors &tensors = *new Tensors;

// `torch.compile` checks a tensor's deleter to decide whether it may free the tensor. So tensors
// from both allocators get this same deleter.
void release(void *pointer) { tensors.free(pointer, native_deleter); }

c10::DataPtr with_our_deleter(c10::DataPtr owned) {
  void *pointer = owned.get();
  owned.release_context();
  return {pointer, pointer, &release, owned.device()};
}

Device &current_device() {
  DeviceIndex index = 0;
  C10_CUDA_CHECK(c10::cuda::GetDevice(&index));
  return tensors.device(index);
}

// Where PyTorch's allocator gets the segments of a pool that borrows them.
using Source = std::conditional_t<BEFORE_2_11, torch_api::CUDAAllocator *, std::shared_ptr<torch_api::CUDAAllocator>>;
Source lender();

class Allocator : public torch_api::CUDAAllocator {
 public:
  // Parts of PyTorch, and libraries built on it, turn features off if the name is not "native".
  std::string name() override { return "native"; }
  bool initialized() override { return native->initialized(); }

  void init(int count) override {
    native->init(count);
    while (int(tensors.devices.size()) < count) {
      Device &device = tensors.add_device();
      // `PYTORCH_ALLOC_CONF` can set a fraction.
      if (double fraction = native->getMemoryFraction(device.index); fraction < 1) device.set_fraction(fraction);
    }
  }

  // Allocating and freeing.

  c10::DataPtr allocate(size_t size) override {
    if (!isEnabled()) return native->allocate(size);
    Device &device = current_device();
    auto stream = c10::cuda::getCurrentCUDAStream(device.index);
    device.introduce(stream);
    void *pointer = size ? tensors.allocate(device, size, stream.stream()) : nullptr;
    return {pointer, pointer, &release, c10::Device(c10::kCUDA, device.index)};
  }

  void *raw_alloc(size_t size) override { return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream()); }

  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    if (!size || !isEnabled()) return native->raw_alloc_with_stream(size, stream);
    Device &device = current_device();
    device.introduce(c10::cuda::getCurrentCUDAStream(device.index));
    return tensors.allocate(device, size, stream);
  }

  void raw_delete(void *pointer) override { tensors.free(pointer, native->raw_deleter()); }
  c10::DeleterFnPtr raw_deleter() const override { return isEnabled() ? &release : native->raw_deleter(); }
  void copy_data(void *to, const void *from, size_t size) const override { native->copy_data(to, from, size); }
  void enable(bool value) override { native->enable(value); }

  bool isEnabled() const override {
    static const bool uncached = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    return !uncached && native->isEnabled();
  }

  using CUDAAllocator::recordStream;

  void recordStream(const c10::DataPtr &owned, c10::cuda::CUDAStream stream) override {
    if (!owned.get() || tensors.use_on(owned.get(), stream) || owned.get_deleter() != &release) return;
    // PyTorch's allocator ignores a pointer that does not carry that allocator's deleter.
    c10::DataPtr lent(owned.get(), owned.get(), native_deleter, owned.device());
    auto disown = c10::make_scope_exit([&] { lent.release_context(); });
    native->recordStream(lent, stream);
  }

  void *getBaseAllocation(void *pointer, size_t *size) override {
    DeviceIndex index = 0;
    size_t bytes = 0;
    auto read = [&](Block &block) { index = block.device, bytes = rounded(block.requested); };
    if (!tensors.with_block(pointer, read)) {
      pointer = native->getBaseAllocation(pointer, &bytes);
      Device *lender = tensors.lender_of(pointer);
      if (size) *size = bytes;
      if (!lender) return pointer;
      index = lender->index;
    }
    // Callers send the base by legacy IPC, with an offset. The driver refuses that for mapped memory.
    check(pagewell_internal_plain_page(tensors.device(index).manager, &pointer, &bytes));
    if (size) *size = bytes;
    return pointer;
  }

  // The cache, and the limit.

  void emptyCache(MempoolId_t pool) override {
    native->emptyCache(pool);
    tensors.observe_native();
    if (pool != MempoolId_t{0, 0}) return;
    for (auto &device : tensors.devices) device->trim();
  }

  void cacheInfo(DeviceIndex index, size_t *largest) override {
    *largest = std::max(*largest, tensors.device(index).largest_request());
  }

  double getMemoryFraction(DeviceIndex index) override { return tensors.device(index).fraction(); }
  void setMemoryFraction(double fraction, DeviceIndex index) override { tensors.device(index).set_fraction(fraction); }

  std::vector<torch_api::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
    return native->getExpandableSegmentSizes(index);
  }

  // Statistics, snapshots and observers.

  torch_api::DeviceStats getDeviceStats(DeviceIndex index) override {
    Device &device = tensors.device(index);
    device.observe_native();
    auto counts = device.counts();
    return device.with_statistics([&](Statistics &it) { return it.read(counts); });
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    Device &device = tensors.device(index);
    native->resetAccumulatedStats(index);
    auto counts = device.counts();
    device.with_statistics([&](Statistics &it) { it.reset_accumulated(counts); });
  }

  void resetPeakStats(DeviceIndex index) override {
    Device &device = tensors.device(index);
    native->resetPeakStats(index);
    device.observe_native();
    check(pagewell_reset_peaks(device.manager));
    auto counts = device.counts();
    device.with_statistics([&](Statistics &it) { it.reset_peaks(counts); });
  }

#if BEFORE_2_11
  torch_api::SnapshotInfo snapshot(MempoolId_t pool) override { return complete(native->snapshot(pool), pool, true); }

  void recordHistory(bool enabled, torch_api::CreateContextFn gather, size_t most, torch_api::RecordContext when,
                     bool clear) override {
    native->recordHistory(enabled, gather, most, when, clear);
    tensors.history.configure(enabled, gather, most, when, clear, {});
  }
#else
  torch_api::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    return complete(native->snapshot(pool, with_traces), pool, with_traces);
  }

  void recordHistory(bool enabled, torch_api::CreateContextFn gather, size_t most, torch_api::RecordContext when,
                     bool clear, const std::vector<std::string> &skipped) override {
    native->recordHistory(enabled, gather, most, when, clear, skipped);
    std::vector<torch_api::TraceEntry::Action> actions;
    for (const auto &name : skipped) actions.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    tensors.history.configure(enabled, gather, most, when, clear, std::move(actions));
  }
#endif

  // Adds pagewell's part to a snapshot of PyTorch's allocator.
  static torch_api::SnapshotInfo complete(torch_api::SnapshotInfo info, MempoolId_t pool, bool with_traces) {
    for (auto &device : tensors.devices) {
      auto ranges = ranges_of(device->manager);
      // PyTorch's allocator has listed these, with their blocks.
      std::erase_if(ranges, [&](const Range &it) { return device->loans.around(reinterpret_cast<void *>(it.address)); });
      for (auto &segment : tensors.with_blocks([&](auto find) { return segments_of(device->index, ranges, find); })) {
        if (pool == MempoolId_t{0, 0} || pool == segment.owner_private_pool_id) info.segments.push_back(std::move(segment));
      }
    }
    std::sort(info.segments.begin(), info.segments.end(),
              [](auto &a, auto &b) { return std::tie(a.device, a.address) < std::tie(b.device, b.address); });
    if (with_traces) tensors.history.merge_into(info.device_traces);
    // This tells `pagewell replay` that the segments are not those of PyTorch's allocator.
    auto &note = info.external_annotations.emplace_back(0, 0);
    note.time_.t_ = c10::getTime() / 1000;
    note.metadata_ = {{"name", "pagewell"}, {"stage", "START"}};
    return info;
  }

  bool isHistoryEnabled() override { return native->isHistoryEnabled(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &note) override { native->recordAnnotation(note); }
  void setUserMetadata(const std::string &text) override { native->setUserMetadata(text); }
  std::string getUserMetadata() override { return native->getUserMetadata(); }

  void pushCompileContext(std::string &text) override {
    native->pushCompileContext(text);
    History::compiling.push_back(text);
  }

  void popCompileContext() override {
    native->popCompileContext();
    if (!History::compiling.empty()) History::compiling.pop_back();
  }

  void attachOutOfMemoryObserver(torch_api::OutOfMemoryObserver observer) override { tensors.add_observer(std::move(observer)); }

  void attachAllocatorTraceTracker(torch_api::AllocatorTraceTracker tracker) override {
    native->attachAllocatorTraceTracker(tracker);
    tensors.history.add_tracker(std::move(tracker));
  }

  // Private pools.

  void beginAllocateToPool(DeviceIndex index, MempoolId_t pool, std::function<bool(cudaStream_t)> filter) override {
    Pools &pools = tensors.device(index).pools;
    // PyTorch 2.10 refuses another source of segments beside expandable ones.
    bool borrows = !pools.has(pool) && !(BEFORE_2_11 && torch_api::CUDAAllocatorConfig::expandable_segments());
    // A source can be named only by the call that makes the pool, whose use of it ends at once.
    if (borrows) native->createOrIncrefPool(index, pool, lender());
    native->beginAllocateToPool(index, pool, filter);
    if (borrows) native->releasePool(index, pool);
    pools.begin(pool, std::move(filter), c10::cuda::getCurrentCUDAStream(index), borrows);
  }

  void endAllocateToPool(DeviceIndex index, MempoolId_t pool) override {
    tensors.end_bracket(tensors.device(index), pool);
    native->endAllocateToPool(index, pool);
  }

  void releasePool(DeviceIndex index, MempoolId_t pool) override {
    tensors.device(index).pools.release(pool);
    native->releasePool(index, pool);
  }

  void createOrIncrefPool(DeviceIndex index, MempoolId_t pool, Source source) override {
    native->createOrIncrefPool(index, pool, std::move(source));
    tensors.device(index).pools.add_native_use(pool);
  }

#if BEFORE_2_11
  void setUseOnOOM(DeviceIndex index, MempoolId_t pool) override {
    native->setUseOnOOM(index, pool);
    tensors.device(index).pools.set_serves_others(pool, true);
  }
#else
  void setUseOnOOM(DeviceIndex index, MempoolId_t pool, bool serves) override {
    native->setUseOnOOM(index, pool, serves);
    tensors.device(index).pools.set_serves_others(pool, serves);
  }
#endif

  int getPoolUseCount(DeviceIndex index, MempoolId_t pool) override { return native->getPoolUseCount(index, pool); }
  void setNoSplit(DeviceIndex index, MempoolId_t pool) override { native->setNoSplit(index, pool); }

  bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t pool, const std::unordered_set<void *> &expected) override {
    return native->checkPoolLiveAllocations(index, pool, expected);
  }

  std::shared_ptr<torch_api::AllocatorState> getCheckpointState(DeviceIndex index, MempoolId_t pool) override {
    TORCH_CHECK(!tensors.device(index).pools.is_graph_pool(pool),
                "pagewell cannot save the state of a pool that only graphs have used; capture them into a MemPool");
    return native->getCheckpointState(index, pool);
  }

  torch_api::CheckpointDelta setCheckpointPoolState(DeviceIndex index, std::shared_ptr<torch_api::AllocatorState> state) override {
    auto delta = native->setCheckpointPoolState(index, std::move(state));
    for (auto &owned : delta.dataptrs_allocd) owned = with_our_deleter(std::move(owned));
    tensors.observe_native();
    return delta;
  }

  // Other devices and processes.

  void enablePeerAccess(DeviceIndex reader, DeviceIndex owner) override {
    native->enablePeerAccess(reader, owner);
    check(pagewell_grant_peer_access(tensors.device(owner).manager, reader));
  }

  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                          cudaStream_t stream, bool are_peers) override {
    // `cudaMemcpyAsync` cannot copy mapped memory between devices that are not peers.
    if (are_peers || to_device == from_device) return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  torch_api::ShareableHandle shareIpcHandle(void *pointer) override {
    DeviceIndex index = 0;
    if (Device *lender = tensors.lender_of(pointer)) {
      auto *segment = static_cast<char *>(lender->loans.around(pointer));
      return {static_cast<char *>(pointer) - segment, tensors.ipc.offer(lender->manager, segment)};
    }
    if (!tensors.with_block(pointer, [&](Block &block) { index = block.device; })) return native->shareIpcHandle(pointer);
    std::string handle = tensors.ipc.offer(tensors.device(index).manager, pointer);
    tensors.with_block(pointer, [](Block &block) { block.shared = true; });
    return {0, std::move(handle)};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (!Ipc::is_ours(handle)) return native->getIpcDevPtr(std::move(handle));
    Device &device = current_device();
    return tensors.ipc.open(device.manager, device.index, handle);
  }

  // What only later versions of PyTorch have.

#ifdef HAS_attachOomRejectionObserver
  void attachOomRejectionObserver(torch_api::OomRejectionObserver observer) override {
    native->attachOomRejectionObserver(std::move(observer));
  }
#endif
#ifdef HAS_markCaptureBegin
  void markCaptureBegin(DeviceIndex index) override { native->markCaptureBegin(index); }
  void markCaptureEnd(DeviceIndex index) override { native->markCaptureEnd(index); }
#endif
#ifdef HAS_isCaptureContext
  bool isCaptureContext(DeviceIndex index) override { return native->isCaptureContext(index); }
#endif
#ifdef HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return true; }
#endif
#ifdef HAS_getContextForPointer
  Context getContextForPointer(const void *pointer) override {
    Context context;
    return tensors.with_block(pointer, [&](Block &block) { context = block.context; }) ? context : native->getContextForPointer(pointer);
  }
#endif
#ifdef HAS_annotateMemory
  void annotateMemory(const void *pointer, const std::string &text) override {
    std::optional<Block> found;
    if (!tensors.with_block(pointer, [&](Block &block) { found = block; })) return native->annotateMemory(pointer, text);
    Context context = tensors.history.gather(torch_api::RecordContext::ALL);
    tensors.history.record(torch_api::TraceEntry::ANNOTATE, reinterpret_cast<size_t>(pointer), *found, context, &text);
  }
#endif
#ifdef HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t size, void *address) override {
    current_device().uses_native = true;
    c10::DataPtr owned = with_our_deleter(native->allocateWithAddress(size, address));
    tensors.observe_native();
    return owned;
  }
#endif
#ifdef HAS_restoreExpandableSegment
  void restoreExpandableSegment(DeviceIndex index, cudaStream_t stream, MempoolId_t pool, bool is_small, size_t address,
                                size_t reserved, size_t segment, torch_api::Expandable_Segments_Handle_Type type,
                                const std::vector<std::pair<size_t, size_t>> &mapped) override {
    tensors.device(index).uses_native = true;
    native->restoreExpandableSegment(index, stream, pool, is_small, address, reserved, segment, type, mapped);
    tensors.observe_native();
  }
#endif
};

// PyTorch's allocator calls only these two methods of a source, in place of `cudaMalloc` and `cudaFree`.
class Lender final : public Allocator {
  void *raw_alloc(size_t size) override { return current_device().loans.lend(size); }

  void raw_delete(void *segment) override {
    Device &device = *tensors.lender_of(segment);
    tensors.ipc.withdraw(segment);
    device.loans.end(segment);
    // Waiting for the device would invalidate a capture.
    if (device.pools.is_capturing()) return device.park(segment);
    c10::cuda::CUDAGuard guard(device.index);
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    warn(pagewell_free(device.manager, segment));
  }
};

Source lender() {
  static Source &only = *new Source(new Lender);
  return only;
}

}  // namespace
}  // namespace pagewell

// Call it once, before PyTorch starts CUDA.
extern "C" __attribute__((visibility("default"))) void pagewell_torch_install() {
  auto *ours = new pagewell::Allocator;
  pagewell::native = pagewell::torch_api::allocator.exchange(ours);
  bool was_enabled = pagewell::native->isEnabled();
  pagewell::native->enable(true);
  pagewell::native_deleter = pagewell::native->raw_deleter();
  pagewell::native->enable(was_enabled);
  c10::SetAllocator(c10::kCUDA, ours, std::numeric_limits<uint8_t>::max());
}
