// The text of `torch.OutOfMemoryError`. It starts with the figures that PyTorch's own message has, in the
// same words, since scripts look for some of them.

#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <sstream>
#include <vector>

#include "library.h"

namespace pagewell {

// A sentence for each process on the device. It is empty if NVIDIA's management library cannot tell.
inline std::string describe_processes(DeviceIndex index) {
  // The first version of `nvmlProcessInfo_t`.
  struct Process {
    unsigned pid;
    unsigned long long bytes;
  };
  static void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  auto call = [](const char *name, auto... arguments) {
    auto function = reinterpret_cast<int (*)(decltype(arguments)...)>(library ? dlsym(library, name) : nullptr);
    return function && function(arguments...) == 0;
  };
  static bool is_started = call("nvmlInit_v2");
  char bus[32];
  void *device;
  std::vector<Process> processes(256);
  unsigned count = processes.size();
  if (!is_started || cudaDeviceGetPCIBusId(bus, sizeof bus, index) != cudaSuccess ||
      !call("nvmlDeviceGetHandleByPciBusId_v2", &bus[0], &device) ||
      !call("nvmlDeviceGetComputeRunningProcesses", device, &count, processes.data())) {
    return "";
  }
  processes.resize(count);
  std::ostringstream text;
  for (auto [pid, bytes] : processes) {
    text << (pid == unsigned(getpid()) ? "Including non-PyTorch memory, this process" : "Process " + std::to_string(pid))
         << " has " << c10::CachingAllocator::format_size(bytes) << " memory in use. ";
  }
  return text.str();
}

struct Shortage {
  DeviceIndex device;
  size_t requested, capacity, free, allocated, reserved;
  // What the memory fraction allows, or `PAGEWELL_UNLIMITED`.
  uint64_t allowed;
  // The fraction is what sets pagewell's limit.
  bool is_fraction_tightest;

  std::string message(std::string explanation) const {
    auto size = c10::CachingAllocator::format_size;
    constexpr std::string_view kAdvice = "raise `limit`";
    if (size_t at = explanation.rfind(kAdvice); is_fraction_tightest && at != std::string::npos) {
      explanation.replace(at, kAdvice.size(), "raise the memory fraction");
    }
    std::ostringstream text;
    text << "CUDA out of memory. Tried to allocate " << size(requested) << ". GPU " << int(device)
         << " has a total capacity of " << size(capacity) << " of which " << size(free) << " is free. "
         << describe_processes(device) << (allowed == PAGEWELL_UNLIMITED ? "" : size(allowed) + " allowed; ")
         << "Of the allocated memory " << size(allocated) << " is allocated by PyTorch, and "
         << size(reserved - std::min(reserved, allocated)) << " is reserved by PyTorch but unallocated.\n"
         << "pagewell: " << explanation;
    return text.str();
  }
};

}  // namespace pagewell
