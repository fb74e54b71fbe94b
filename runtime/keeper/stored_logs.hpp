#pragma once

/// `shardwire logs NAME` prints a named mesh's output, rank by rank, while it runs and after it has
/// ended. Standard output and standard error are merged.
///
/// Each host appends a rank's output to `~/.local/state/shardwire/logs/NAME/rank-N.log`, and notes
/// there how the rank failed. Only its owner can read that folder, and `XDG_STATE_HOME` moves it.
/// When the file reaches 16 MiB it becomes `rank-N.log.1`, and the lines that were there before are
/// dropped. Launching a named mesh removes the log folders of ended meshes, except for the latest
/// 32.
///
/// With `--log-dir`, the files go to that folder instead, whether or not the mesh has a name. They
/// then hold only the ranks' own lines, and have no size limit.
///
/// While a mesh runs, its keepers serve the logs, so the hosts need no shared file system. After it
/// has ended, `shardwire logs` reads the files that this host can see. For any other log, it names
/// the host and the folder.

#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/runtime/keeper/protocol.hpp"

namespace shardwire::stored_logs {

/// A log in a default folder is two files, `rank-N.log` and the older `rank-N.log.1`, of about this
/// size at most.
inline constexpr int64_t largest_file = 16 << 20;

std::filesystem::path default_folder(const std::string& mesh);
std::filesystem::path file_in(const std::filesystem::path& folder, int64_t rank);
std::filesystem::path older_file(const std::filesystem::path& file);

/// Makes a mesh's default folder, which is private, and removes the oldest of those of ended
/// meshes. The folder counts as in use while the descriptor is open.
expected<unique_fd> claim_default_folder(const std::string& mesh);

/// What it takes to find a mesh's logs, also once its name has been freed.
struct index {
  mesh_record record;
  std::string folder; ///< On each rank's host. Empty: the default.
};

expected<void> store_index(const index& where);
expected<index> load_index(const std::string& mesh);

/// Whole lines, of a MiB at most. It blocks.
expected<log_page> read(const std::filesystem::path& file, const log_request& request);

} // namespace shardwire::stored_logs
