#pragma once

#include <arpa/inet.h>
#include <poll.h>

#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire::test {

/// Passes connections on to another port of loopback. It records their bytes, and can change one.
class proxy {
public:
  explicit proxy(uint16_t target) : target_(target) {
    auto own = address_of(0);
    socklen_t size = sizeof own;
    if (::bind(listening_.get(), reinterpret_cast<sockaddr*>(&own), size) != 0 ||
        ::listen(listening_.get(), 16) != 0 ||
        ::getsockname(listening_.get(), reinterpret_cast<sockaddr*>(&own), &size) != 0)
      throw std::runtime_error{"the proxy cannot listen"};
    port_ = ntohs(own.sin_port);
    accepting_ = std::thread{[this] { accept_all(); }};
  }

  ~proxy() {
    ::shutdown(listening_.get(), SHUT_RDWR);
    accepting_.join();
    for (const auto& one : sockets_)
      ::shutdown(one.get(), SHUT_RDWR);
    for (auto& one : copying_)
      one.join();
  }

  uint16_t port() const { return port_; }

  bool has_seen(std::string_view bytes) {
    std::lock_guard lock{mutex_};
    return recorded_.find(bytes) != std::string::npos;
  }

  /// Flips a bit of the byte that is `offset` bytes from now, in one direction.
  void flip(bool to_owner, int64_t offset) {
    std::lock_guard lock{mutex_};
    until_flip_[to_owner ? 1 : 0] = offset;
  }

  int flips() const { return flips_; }

private:
  static sockaddr_in address_of(uint16_t port) {
    return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  }

  void accept_all() {
    for (int near = 0; (near = ::accept4(listening_.get(), nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      sockets_.emplace_back(near);
      int far = sockets_.emplace_back(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
      auto owner = address_of(target_);
      static_cast<void>(::connect(far, reinterpret_cast<sockaddr*>(&owner), sizeof owner));
      copying_.emplace_back([=, this] { copy(near, far, until_flip_[1]); });
      copying_.emplace_back([=, this] { copy(far, near, until_flip_[0]); });
    }
  }

  void copy(int from, int to, int64_t& until_flip) {
    std::string bytes(64 << 10, '\0');
    for (ssize_t count = 0; (count = ::recv(from, bytes.data(), bytes.size(), 0)) > 0;) {
      std::unique_lock lock{mutex_};
      if (until_flip >= 0 && until_flip < count) {
        bytes[until_flip] ^= 1;
        ++flips_;
      }
      until_flip -= count;
      recorded_.append(bytes, 0, count);
      lock.unlock();
      ::send(to, bytes.data(), count, MSG_NOSIGNAL);
    }
    ::shutdown(to, SHUT_RDWR);
  }

  uint16_t target_;
  uint16_t port_ = 0;
  unique_fd listening_{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::mutex mutex_;
  std::string recorded_;
  std::array<int64_t, 2> until_flip_{-1, -1};
  std::atomic<int> flips_ = 0;
  std::list<unique_fd> sockets_;
  std::list<std::thread> copying_;
  std::thread accepting_;
};

} // namespace shardwire::test
