#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardwire/net/peer.hpp"

namespace shardwire {

enum class rank_phase : uint8_t {
  running,
  frozen,     ///< It lives, and answers no ping.
  restarting, ///< It has ended, and is about to be started again.
  finished,   ///< It exited with status 0.
  failed,
  stopped, ///< On request.
  lost,    ///< Its host cannot be reached, or nobody knows how it ended.
};

std::string_view to_string(rank_phase phase);

/// What is known of one process of a mesh.
struct rank_state {
  int64_t rank = 0;
  rank_phase phase = rank_phase::running;
  int64_t generation = 0; ///< How often it has been started again.
  std::string host;
  int64_t pid = 0;
  /// Empty until it has joined. A program need not ever join.
  std::optional<peer_id> address;
  /// The rest is for one that has ended.
  int exit_status = 0;
  int signal = 0;
  std::string exception; ///< One that nothing caught.
  std::vector<std::string> last_lines;
  /// Set only for `on_change`, when the news is that a broadcast of this process failed there.
  std::optional<error> failed_broadcast;

  bool has_ended() const { return phase >= rank_phase::finished; }

  /// Such as "was killed by SIGABRT: out of memory".
  std::string describe() const;
};

} // namespace shardwire
