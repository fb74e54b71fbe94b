#pragma once

#include <sys/types.h>

#include <span>

#include "shardwire/transport/engine/transfer.hpp"
#include "shardwire/transport/shm/segment_mapping.hpp"

namespace shardwire {

/// The process at the other end of a Unix socket. Thread-safe.
///
/// It holds the socket open, so the owner sees no hang-up while a thread may still be copying.
class peer_process {
public:
  /// Refuses a process of another user.
  static expected<std::shared_ptr<peer_process>> behind(int socket);

  ~peer_process();

  /// Opens a socket on which one byte is sent just before the hang-up, so that the peer can tell an
  /// orderly end from this process's death. The connection itself may be too full for that byte.
  /// Gives the end to pass to the peer, or nothing after the first call. It is not thread-safe.
  expected<unique_fd> open_goodbye_socket();

  /// Before other threads use this.
  void watch_liveness_page(const unique_fd& page);

  /// Also false once it has hung up.
  bool alive() const;
  /// Whether it has not died, mostly with no system call.
  bool shows_life() const;
  bool is_this_process() const { return pid_ == ::getpid(); }

  /// Readable once the process has ended. Empty where the kernel cannot tell.
  unique_fd exit_signal() const;

  /// Whether its ordinary memory can be copied, found by reading a word whose value is known.
  expected<void> probe(uint64_t address, uint64_t value) const;

  /// A range of a piece whose buffer starts at `buffer` in the peer's address space.
  struct stretch {
    const transfer_piece* piece = nullptr;
    uint64_t buffer = 0;
    byte_range range;
  };

  /// In as few system calls as it can. It uses the ranges up.
  expected<void> copy(direction way, std::span<stretch> all) const;

private:
  unique_fd socket_;
  unique_fd pidfd_;
  pid_t pid_ = 0;
  unique_fd goodbye_;
  std::shared_ptr<segment_mapping> liveness_page_;
};

/// Whether the byte has come on the socket from `open_goodbye_socket`.
bool has_said_goodbye(const unique_fd& socket);

/// Whether the socket is a Unix socket whose other end belongs to this user.
bool is_same_user(int socket);

/// Of the process at the other end of a Unix socket; 0 in a pid namespace that this one cannot see.
pid_t pid_behind(int socket);

} // namespace shardwire
