// The workspaces of cuBLAS, which PyTorch keeps for each stream, and which graphs use without saying so.
//
// From 2.12, destroying a graph frees those of its stream, although other graphs may still use them. On
// PyTorch's allocator only that stream could get the memory; on pagewell any could.
#pragma once

#include <c10/core/Allocator.h>

#include <map>
#include <shared_mutex>

// The header that declares these includes those of four CUDA libraries, which may not be installed. So the
// build copies the fields out of it.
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

}  // namespace pagewell
