// Tensors that cross between processes.
//
// PyTorch sends an IPC handle as plain bytes, but mapped memory must be sent as file descriptors.
// So the handle holds the name of a socket of this process, and a random key. A thread, started
// when the first tensor is shared, sends the memory to a client that presents the key, and ends
// that share when the client says that it has closed the memory. The socket is in Linux's abstract
// namespace, and answers only processes of the same user.

#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <c10/util/ScopeExit.h>
#include <c10/util/error.h>

#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "library.h"

namespace pagewell {

class Ipc {
  static constexpr std::string_view kPrefix = "pagewell-";
  static constexpr size_t kKeyBytes = 32;
  static constexpr size_t kNameBytes = kPrefix.size() + kKeyBytes;
  static constexpr timeval kPatience = {60, 0};

  static constexpr timeval kPatienceAtClose = {1, 0};
  // What a client sends after the key.
  static constexpr char kOpen = 'o', kClose = 'c';

  struct Offer {
    pagewell_manager *manager;
    void *pointer;
    std::vector<uint64_t> shares = {};
  };

 public:
  static bool is_ours(const std::string &handle) {
    return handle.size() == kNameBytes + kKeyBytes && handle.starts_with(kPrefix);
  }

  // The IPC handle of a live allocation. It is the same on each call, because PyTorch uses it as a
  // cache key.
  std::string offer(pagewell_manager *manager, void *pointer) {
    std::lock_guard lock(mutex_);
    if (name_.empty()) listen();
    std::string &key = keys_[pointer];
    if (key.empty()) offers_[key = random_key()] = {manager, pointer};
    has_offers_ = true;
    return name_ + key;
  }

  bool has_offers() const { return has_offers_.load(std::memory_order_relaxed); }

  // Ends the shares of an allocation. That is safe at its free, because PyTorch frees a tensor that
  // was sent only once every receiver has released it.
  void withdraw(void *pointer) {
    std::lock_guard lock(mutex_);
    auto key = keys_.extract(pointer);
    if (!key) return;
    Offer offer = std::move(offers_.extract(key.mapped()).mapped());
    has_offers_ = !offers_.empty();
    for (uint64_t share : offer.shares) warn(pagewell_end_share(offer.manager, share));
  }

  std::shared_ptr<void> open(pagewell_manager *manager, DeviceIndex device, const std::string &handle) {
    std::lock_guard lock(opening_);
    auto &[pointer, users] = opened_[handle];
    auto forget = c10::make_scope_exit([&] {
      if (!opened_[handle].first) opened_.erase(handle);
    });
    if (!pointer) pointer = fetch(manager, handle);
    users++;
    return {pointer, [this, manager, device, handle](void *) { close(manager, device, handle); }};
  }

 private:
  static std::string random_key() {
    std::random_device random;
    std::string key;
    while (key.size() < kKeyBytes) {
      for (uint32_t bits = random(), digit = 0; digit < 8; digit++, bits /= 16) key += "0123456789abcdef"[bits % 16];
    }
    return key;
  }

  // Calls `bind` or `connect` with a name in the abstract namespace.
  static bool with_name(int (*call)(int, const sockaddr *, socklen_t), int socket, const std::string &name) {
    sockaddr_un address = {AF_UNIX, {}};
    name.copy(address.sun_path + 1, kNameBytes);
    return call(socket, reinterpret_cast<sockaddr *>(&address), offsetof(sockaddr_un, sun_path) + 1 + kNameBytes) == 0;
  }

  static bool is_same_user(int socket) {
    ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
  }

  void listen() {
    std::string name = std::string(kPrefix) + random_key();
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    auto closer = c10::make_scope_exit([&] { ::close(listener); });
    TORCH_CHECK(with_name(::bind, listener, name) && ::listen(listener, SOMAXCONN) == 0,
                "pagewell cannot make the socket that shares tensors: ", c10::utils::str_error(errno));
    std::thread([this, listener] { serve(listener); }).detach();
    closer.release();
    name_ = name;
  }

  [[noreturn]] void serve(int listener) {
    for (;;) {
      int client = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      if (client < 0) {
        // The process may be out of descriptors for a while.
        usleep(10'000);
        continue;
      }
      if (is_same_user(client)) answer(client);
      ::close(client);
    }
  }

  void answer(int client) {
    for (int way : {SO_RCVTIMEO, SO_SNDTIMEO}) setsockopt(client, SOL_SOCKET, way, &kPatience, sizeof kPatience);
    std::string request(kKeyBytes + 1, 0);
    if (TEMP_FAILURE_RETRY(recv(client, request.data(), kKeyBytes + 1, MSG_WAITALL)) != kKeyBytes + 1) return;
    std::lock_guard lock(mutex_);
    auto found = offers_.find(request.substr(0, kKeyBytes));
    if (found == offers_.end()) return;
    if (auto &shares = found->second.shares; request.back() == kClose) {
      if (shares.empty()) return;
      warn(pagewell_end_share(found->second.manager, shares.back()));
      return shares.pop_back();
    }
    uint64_t share;
    pagewell_status status = pagewell_internal_share(found->second.manager, found->second.pointer, client, &share);
    status == PAGEWELL_OK ? found->second.shares.push_back(share) : warn(status);
  }

  static bool ask(int server, const std::string &handle, char verb) {
    std::string request = handle.substr(kNameBytes) + verb;
    return with_name(::connect, server, handle) && is_same_user(server) &&
           send(server, request.data(), request.size(), MSG_NOSIGNAL) == ssize_t(request.size());
  }

  // Tells the sender that one share has ended, so that its memory can sleep. The sender may be gone.
  static void say_closed(const std::string &handle) {
    int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    for (int way : {SO_RCVTIMEO, SO_SNDTIMEO}) setsockopt(server, SOL_SOCKET, way, &kPatienceAtClose, sizeof kPatienceAtClose);
    // The sender hangs up once it has ended the share.
    if (char none; ask(server, handle, kClose)) TEMP_FAILURE_RETRY(recv(server, &none, 1, 0));
    ::close(server);
  }

  static void *fetch(pagewell_manager *manager, const std::string &handle) {
    int server = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    auto closer = c10::make_scope_exit([&] { ::close(server); });
    TORCH_CHECK(ask(server, handle, kOpen),
                "pagewell cannot reach the process that sent this tensor. It must still be running, "
                "as the same user and in the same network namespace");
    void *pointer;
    check(pagewell_open_shared(manager, server, nullptr, &pointer, nullptr));
    return pointer;
  }

  void close(pagewell_manager *manager, DeviceIndex device, const std::string &handle) noexcept {
    // Wait for the device: any stream may have used the memory, and the sender is about to be told
    // that the memory is free.
    int before = device;
    if (cudaGetDevice(&before) == cudaSuccess && cudaSetDevice(device) == cudaSuccess) {
      cudaDeviceSynchronize();
      cudaSetDevice(before);
    }
    std::lock_guard lock(opening_);
    auto found = opened_.find(handle);
    if (--found->second.second > 0) return;
    warn(pagewell_free(manager, found->second.first));
    opened_.erase(found);
    say_closed(handle);
  }

  std::mutex mutex_;
  std::atomic<bool> has_offers_ = false;
  std::string name_;
  std::map<std::string, Offer> offers_;
  std::map<void *, std::string> keys_;

  std::mutex opening_;
  // The allocations that this process has open, each with its number of users, by handle.
  std::map<std::string, std::pair<void *, int>> opened_;
};

}  // namespace pagewell
