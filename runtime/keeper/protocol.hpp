#pragma once

// What launchers, keepers and ranks tell each other. A keeper is the process on each host that
// starts that host's ranks, watches them and collects their output.

#include "shardwire/runtime/mesh/mesh_record.hpp"

namespace shardwire {

inline const std::string keeper_service = "$keeper";

/// Keeps constructors' attachments. An endpoint is "VERB ID RANK POSITION LENGTH", so that a
/// keeper need not decode the bytes that it is given. The verbs are hold, put, get and release, and
/// the first two give how many bytes the keeper has.
inline const std::string arguments_service = "$arguments";

/// Begins a keeper's line on standard output, which a login script may write to as well.
inline const std::string greeting_mark = "shardwire-keeper ";

/// From SIGTERM until SIGKILL when nobody waits for the ranks, as after Ctrl-C or a launcher's
/// death.
inline constexpr std::chrono::seconds hurried_grace{2};

using variables = std::map<std::string, std::string>;

/// One line on a keeper's standard input, where no other user can read the token.
struct keeper_orders {
  variables settings; ///< An empty `listen` is for the keeper to choose.
  std::string token;
  int64_t index = 0;  ///< -1: that of its Slurm task.
  bool forks = false; ///< So that it can outlive the command that started it.
};

struct keeper_greeting {
  int64_t index = 0;
  peer_id address;
  int free_port = 0;
  std::string host;
};

struct keeper_job {
  mesh_record record;
  std::vector<std::string> program;
  variables environment;
  std::string directory;
  std::string log_folder;
  std::string bind;
  int64_t restarts = 0;
  int64_t backoff_ms = 0;
  int torch_port = 0;   ///< 0: set none of torch.distributed's variables.
  int64_t grace_ms = 0; ///< From a SIGTERM to the keeper or its launcher until SIGKILL.
  bool is_on_slurm = false;
};

/// The ranks that have changed since the version that was asked about.
struct keeper_news {
  int64_t version = 0;
  std::vector<rank_state> ranks;
};

struct rank_line {
  int64_t rank = 0;
  bool is_error = false;
  std::string text;
};

struct output_page {
  int64_t next = 0; ///< The number of the line after these.
  std::vector<rank_line> lines;
};

/// A place in a log, which stays valid when its file is renamed.
struct log_position {
  uint64_t inode = 0; ///< 0 before the first read.
  int64_t offset = 0;
  uint64_t check = 0; ///< Of the bytes before it, since a later file may get the same inode.

  bool operator==(const log_position&) const = default;
};

struct log_request {
  int64_t rank = 0;
  log_position from;
  int64_t tail = -1; ///< For the first read: how many of the last lines. -1 is all.
  bool follows = false;
};

struct log_page {
  log_position next;
  std::string text;
  bool follows_gap = false; ///< The place that was asked for is no longer in the log.
  bool has_more = false;
  bool has_ended = false; ///< Its rank had, before this was read.
};

SHARDWIRE_DECLARE_JSON(log_position);
SHARDWIRE_DECLARE_JSON(log_request);
SHARDWIRE_DECLARE_JSON(log_page);
SHARDWIRE_DECLARE_JSON(keeper_orders);
SHARDWIRE_DECLARE_JSON(keeper_greeting);
SHARDWIRE_DECLARE_JSON(keeper_job);
SHARDWIRE_DECLARE_JSON(keeper_news);
SHARDWIRE_DECLARE_JSON(rank_line);
SHARDWIRE_DECLARE_JSON(output_page);

} // namespace shardwire
