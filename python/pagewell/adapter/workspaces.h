// The workspaces of cuBLAS, which PyTorch keeps for each stream, and which graphs use without saying so.
//
// From PyTorch 2.12, destroying a graph frees the workspaces of its stream, although other graphs
// may still use them. PyTorch's allocator would give that memory only to the same stream, but
// pagewell could give it to any stream.
#pragma once

#include <c10/core/Allocator.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>
#include <vector>

#include "library.h"

// The header that declares these also includes the headers of four CUDA libraries, which may not be
// installed. So the build copies the struct's fields from that header into `WORKSPACE_FIELDS`.
#ifdef WORKSPACE_FIELDS
namespace at::cuda {
struct WorkspaceMapWithMutex {
  WORKSPACE_FIELDS
};
C10_IMPORT WorkspaceMapWithMutex &cublas_handle_stream_to_workspace();
C10_IMPORT WorkspaceMapWithMutex &cublaslt_handle_stream_to_workspace();
}  // namespace at::cuda
#endif

namespace pagewell {

// None of the workspaces is freed during a call of `visit`.
template <typename Visit>
void visit_workspaces(Visit visit) {
#ifdef WORKSPACE_FIELDS
  auto show = [&](auto &entry) {
    if constexpr (requires { entry.get(); }) visit(entry.get());
    else if constexpr (requires { entry.first.get(); }) visit(entry.first.get());
  };
  for (auto *workspaces : {&at::cuda::cublas_handle_stream_to_workspace(), &at::cuda::cublaslt_handle_stream_to_workspace()}) {
    std::shared_lock lock(workspaces->mutex);
    for (auto &[key, entry] : workspaces->map) show(entry);
  }
#endif
}

// Keeps one device's workspaces for the graphs that may use them. A graph is known by its capture group.
class Workspaces {
 public:
  explicit Workspaces(pagewell_manager *manager) : manager_(manager) {}

  void keep(void *pointer, uint64_t group) {
    std::lock_guard lock(mutex_);
    users_[pointer].insert(group);
  }

  // Notes that PyTorch has freed a workspace. Its memory is freed once no graph may use it.
  void free(void *pointer) {
    std::unique_lock lock(mutex_);
    freed_.insert(pointer);
    lock.unlock();
    free_unused();
  }

  // Notes that a graph's pool is gone, so the graph no longer keeps any workspace.
  void forget(uint64_t group) {
    std::unique_lock lock(mutex_);
    for (auto &[pointer, groups] : users_) groups.erase(group);
    lock.unlock();
    free_unused();
  }

  // It frees with no lock held, because in the check mode a free takes Python's lock.
  void free_unused() {
    std::vector<void *> unused;
    std::unique_lock lock(mutex_);
    auto is_gone = [&](uint64_t group) { return pagewell_internal_graphs_are_destroyed(manager_, group); };
    std::erase_if(freed_, [&](void *pointer) {
      if (!std::ranges::all_of(users_[pointer], is_gone)) return false;
      unused.push_back(pointer);
      return users_.erase(pointer) > 0;
    });
    lock.unlock();
    for (void *pointer : unused) warn(pagewell_free(manager_, pointer));
  }

 private:
  pagewell_manager *const manager_;
  std::mutex mutex_;
  std::map<void *, std::set<uint64_t>> users_;
  std::set<void *> freed_;
};

}  // namespace pagewell
