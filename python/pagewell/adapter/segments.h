// pagewell's memory as the segments of a PyTorch snapshot.
//
// A segment is a stretch of adjacent addresses whose blocks have one stream and one pool. A stitched
// tensor is shown where its pointer is, and its frames are left out of the segments that they come from.

#pragma once

#include <algorithm>

#include "library.h"

namespace pagewell {

struct Range {
  uint64_t address, size;
  pagewell_internal_state state;
  bool is_small;
};

inline std::vector<Range> ranges_of(pagewell_manager *manager) {
  std::vector<Range> ranges;
  auto add = [](void *user, uint64_t address, uint64_t size, pagewell_internal_state state, bool is_small) {
    static_cast<std::vector<Range> *>(user)->push_back({address, size, state, is_small});
  };
  check(pagewell_internal_visit_ranges(manager, add, &ranges));
  std::sort(ranges.begin(), ranges.end(), [](auto &a, auto &b) { return a.address < b.address; });
  return ranges;
}

// `find` gives the block at an address, or null if that is another library's.
template <typename Find>
std::vector<torch_api::SegmentInfo> segments_of(DeviceIndex device, const std::vector<Range> &ranges, Find find) {
  std::vector<torch_api::SegmentInfo> segments;
  bool has_owner = false;
  for (const Range &range : ranges) {
    bool is_live = range.state == pagewell_internal_state::live;
    const Block *block = is_live ? find(range.address) : nullptr;
    auto continues = [&](const torch_api::SegmentInfo &last) {
      return last.address + last.total_size == range.address && last.is_large != range.is_small &&
             (!block || !has_owner || (last.stream == block->stream && last.owner_private_pool_id == block->pool));
    };
    if (segments.empty() || !continues(segments.back())) {
      auto &fresh = segments.emplace_back();
      fresh.device = device;
      fresh.address = range.address;
      fresh.is_large = !range.is_small;
      has_owner = false;
    }
    auto &segment = segments.back();
    auto &info = segment.blocks.emplace_back();
    info.size = range.size;
    info.allocated = is_live;
    info.active = range.state != pagewell_internal_state::free;
    info.requested_size = block ? block->requested : info.active ? range.size : 0;
    if (block) {
      info.context_when_allocated = block->context;
      segment.stream = block->stream;
      segment.owner_private_pool_id = block->pool;
      has_owner = true;
    }
    segment.total_size += info.size;
    segment.allocated_size += info.allocated ? info.size : 0;
    segment.active_size += info.active ? info.size : 0;
    segment.requested_size += info.requested_size;
  }
  return segments;
}

}  // namespace pagewell
