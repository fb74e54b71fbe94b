#pragma once

// What launchers tell a process through its environment.

#include <functional>
#include <optional>

#include "shardwire/net/peer.hpp"

namespace shardwire {

/// Gives the empty text for a variable that is not set.
using variable_reader = std::function<std::string(const std::string&)>;

std::string read_variable(const std::string& name);

struct rank_placement {
  std::string launcher; ///< Empty if none started this process.
  int64_t rank = 0;
  /// Under Shardwire's own launcher.
  std::optional<peer_id> keeper;
  int64_t generation = 0;
  int device = -1;
  /// Under any other.
  int64_t size = 0;
  int64_t local_rank = 0;
  bool is_one_host = false;
  /// Where rank 0 waits for the others: one port, at one or more addresses of its host.
  std::vector<endpoint> rendezvous;
  std::string job; ///< Tells jobs that meet at one port apart.
};

expected<rank_placement> find_placement(const variable_reader& read = read_variable);

// The rest is also for a process that joins no mesh, and so never fails.

struct local_place {
  int64_t rank = 0; ///< Among those of its host.
  bool shares_host = false;
};

/// By the innermost launcher, if there is one.
std::optional<local_place> find_local_place(const variable_reader& read = read_variable);

/// Whether any launcher around this process says so. A trainer on one host is often part of a Slurm
/// or Kubernetes job that has generators on others.
bool has_several_hosts(const variable_reader& read = read_variable);

/// The names or addresses of the job's hosts that its launchers give.
std::vector<std::string> known_job_hosts(const variable_reader& read = read_variable);

/// The first of a Slurm list, such as "gpu07" of "gpu[07-09,12],cpu1".
std::string first_slurm_node(std::string_view list);

} // namespace shardwire
