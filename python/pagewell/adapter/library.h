// The C library, as the adapter uses it.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <pagewell.h>
#include <torch/headeronly/version.h>

#include <cstdio>

#define BEFORE_2_11 (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR <= 210)

extern "C" {

// These match `api/adapter.rs` and `api/python.rs` in the crate `pagewell-ffi`.
struct pagewell_internal_pool {
  uint64_t reserved, peak_reserved, pages, in_holes;
};

struct pagewell_internal_counts {
  // In the order of PyTorch's `StatType`.
  pagewell_internal_pool pools[3];
  uint64_t pages_created, pages_released, reclaims;
};

enum class pagewell_internal_state : uint32_t { free, live, pending };

enum class pagewell_internal_limit : uint32_t { pagewell, pytorch, cupy };

pagewell_status pagewell_internal_set_limit(pagewell_manager *, pagewell_internal_limit, uint64_t);
pagewell_status pagewell_internal_alloc_idle(pagewell_manager *, size_t, void **);
void pagewell_internal_on_pressure(pagewell_manager *, void (*)(void *), void *);
pagewell_status pagewell_internal_share(pagewell_manager *, void *, int32_t, uint64_t *);
pagewell_status pagewell_internal_register_permanently(pagewell_manager *, void *);
void *pagewell_internal_record(pagewell_manager *, const void *, void *const *);
bool pagewell_internal_graphs_are_destroyed(pagewell_manager *, uint64_t);
pagewell_status pagewell_internal_plain_page(pagewell_manager *, void **, size_t *);
pagewell_status pagewell_internal_figures(pagewell_manager *, pagewell_internal_counts *);
pagewell_status pagewell_internal_visit_ranges(
    pagewell_manager *, void (*)(void *, uint64_t, uint64_t, pagewell_internal_state, bool), void *);
}

namespace pagewell {

namespace torch_api = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using Context = std::shared_ptr<c10::GatheredContext>;

// PyTorch's own allocator, which still serves `MemPool`, and places the blocks of `torch.compile`'s graphs.
inline torch_api::CUDAAllocator *native = nullptr;
// Frees a block of PyTorch's allocator. Unlike `raw_delete`, it works even while caching is off.
inline c10::DeleterFnPtr native_deleter = nullptr;

constexpr size_t kAlignment = 512;
constexpr size_t kSmall = 1 << 20;

inline size_t rounded(size_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

inline void check(pagewell_status status) {
  TORCH_CHECK(status == PAGEWELL_OK, "pagewell: ", pagewell_last_error());
}

inline bool is_lack_of_memory(pagewell_status status) {
  return status == PAGEWELL_OUT_OF_MEMORY || status == PAGEWELL_TOO_LARGE;
}

// Like `check`, but prints the error instead of throwing, for use in destructors.
inline void warn(pagewell_status status) noexcept {
  if (status != PAGEWELL_OK) std::fprintf(stderr, "pagewell: %s\n", pagewell_last_error());
}

inline pagewell_usage usage_of(pagewell_manager *manager) {
  pagewell_usage usage;
  check(pagewell_get_usage(manager, &usage, sizeof usage));
  return usage;
}

// What the adapter knows of a live allocation of pagewell's. The library keeps a pointer to it with the allocation.
struct Block {
  size_t requested;
  cudaStream_t stream;
  DeviceIndex device;
  MempoolId_t pool;
  Context context;
  // Another process has been given a handle for it.
  bool shared = false;
  // A captured stream that pagewell cannot track uses the block, so the block must outlive the
  // graph.
  bool outlives_graphs = false;
  // It was a workspace of cuBLAS at the end of a capture.
  bool is_workspace = false;
  // The streams of other devices that use it, and that cannot be registered.
  std::vector<c10::cuda::CUDAStream> foreign_streams = {};
};

}  // namespace pagewell
