#pragma once

#include <sys/types.h>

#include "shardwire/tensor/unique_fd.hpp"
#include "shardwire/transport/transfer.hpp"

namespace shardwire {

/// The process at the other end of a Unix socket. Thread-safe.
///
/// It holds the socket open, so the owner sees no hang-up while a thread may still be copying.
class peer_process {
public:
  /// Refuses a process of another user.
  static expected<std::shared_ptr<peer_process>> behind(int socket);

  bool alive() const;
  bool is_this_process() const { return pid_ == ::getpid(); }

  /// Readable once the process has ended. Empty where the kernel cannot tell.
  unique_fd exit_signal() const;

  /// Whether its ordinary memory can be copied, found by reading a word whose value is known.
  expected<void> probe(uint64_t address, uint64_t value) const;

  /// Copies a range of a piece whose buffer starts at `buffer` in the peer's address space.
  expected<void> copy(direction way, const transfer_piece& piece, uint64_t buffer,
                      byte_range range) const;

private:
  unique_fd socket_;
  unique_fd pidfd_;
  pid_t pid_ = 0;
};

/// Whether the socket is a Unix socket whose other end belongs to this user.
bool is_same_user(int socket);

} // namespace shardwire
