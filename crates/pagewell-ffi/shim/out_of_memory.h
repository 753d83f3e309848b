// Throws PyTorch's own `c10::OutOfMemoryError`, without linking to PyTorch.
//
// Python sees it as `torch.OutOfMemoryError`, and cuDNN catches it to try a smaller workspace. The
// class adds nothing to `c10::Error`, so it is made by that constructor, found in the PyTorch that is
// already loaded. A mangled name states its signature: where one is missing, a plain error is thrown.

#pragma once

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <typeinfo>
#include <utility>

namespace {

// The layout of `c10::SourceLocation`.
struct SourceLocation {
  const char *function;
  const char *file;
  uint32_t line;
};

// Many times the size of a `c10::Error`, which no symbol states.
constexpr size_t kErrorBytes = 4096;

template <typename Pointer>
Pointer torch_symbol(const char *name) {
  // The search goes on into libc10, which this library needs.
  static void *const library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Pointer>(library ? dlsym(library, name) : nullptr);
}

[[noreturn]] void throw_out_of_memory(std::string message) {
#if _GLIBCXX_USE_CXX11_ABI
  auto type = torch_symbol<std::type_info *>("_ZTIN3c1016OutOfMemoryErrorE");
  auto construct = torch_symbol<void (*)(void *, SourceLocation, std::string)>(
      "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
  if (type && construct) {
    void *error = abi::__cxa_allocate_exception(kErrorBytes);
    construct(error, {"pagewell", __FILE__, __LINE__}, std::move(message));
    // Its only base is `std::exception`, whose destructor is virtual.
    abi::__cxa_throw(error, type, [](void *thrown) { static_cast<std::exception *>(thrown)->~exception(); });
  }
#endif
  throw std::runtime_error(message);
}

}  // namespace
