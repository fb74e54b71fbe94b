#pragma once

#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/transport/memory/iovec_list.hpp"

namespace shardwire {

/// Hands a socket the pages of some memory, and not a copy. The kernel reads them at any later
/// time, until the peer has received them. It needs SIGPIPE blocked on its thread.
class page_pipe {
public:
  /// How many bytes it has taken. 0 if this memory or system does not allow it.
  int64_t take(iovec_list& memory);

  bool is_empty() const { return held_ == 0; }

  /// As `send`.
  ssize_t pass_to(int socket);

private:
  unique_fd in_;
  unique_fd out_;
  int64_t held_ = 0;
};

} // namespace shardwire
