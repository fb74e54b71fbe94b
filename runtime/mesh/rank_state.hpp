#pragma once

/// The state of one rank, as `proc_mesh::states` and `proc_mesh::on_change` report it. These are
/// plain values.

#include <optional>
#include <string>
#include <vector>

#include "shardwire/net/peer.hpp"

namespace shardwire {

/// Whether a rank is running, and if not, why.
enum class rank_phase : uint8_t {
  /// The process is alive. It may be busy, and may not have joined the mesh yet.
  running,
  /// It has answered no ping for the setting `frozen_after`. It may recover.
  frozen,
  /// It has failed, and will be started again after a pause.
  restarting,
  /// It exited with status 0.
  finished,
  /// It exited with another status or was killed by a signal, and will not be restarted
  /// automatically.
  failed,
  /// It ended after it was told to stop.
  stopped,
  /// Its host's keeper cannot be reached, or it has ended and nobody knows how.
  lost,
};

/// The name of the enumerator, such as "running".
std::string_view to_string(rank_phase phase);

/// What is known about one process of a mesh.
struct rank_state {
  /// Its rank in the whole process mesh, even if the state came from a slice.
  int64_t rank = 0;
  /// Whether it is running.
  rank_phase phase = rank_phase::running;
  /// How many times it has been restarted or respawned.
  int64_t generation = 0;
  /// Its host's name, or its address if another launcher started the mesh.
  std::string host;
  /// Its process id on that host, or 0 if that is unknown.
  int64_t pid = 0;
  /// The address of its runtime. It is empty until the process has joined, which some programs
  /// never do.
  std::optional<peer_id> address;
  /// Its exit status if it has exited, and otherwise 0.
  int exit_status = 0;
  /// The signal that killed it, or 0.
  int signal = 0;
  /// If it failed, the uncaught C++ or Python exception that its standard error showed, if any.
  std::string exception;
  /// If it has ended, its last 20 lines of output, each cut to 1,000 bytes.
  std::vector<std::string> last_lines;
  /// The error of a broadcast from this process that failed on that rank. It is set only in the
  /// call of an `on_change` listener that reports this.
  std::optional<error> failed_broadcast;

  /// Whether the phase is `finished`, `failed`, `stopped` or `lost`.
  bool has_ended() const { return phase >= rank_phase::finished; }

  /// The state in words, such as "was killed by SIGABRT: out of memory".
  std::string describe() const;
};

} // namespace shardwire
