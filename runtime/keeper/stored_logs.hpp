#pragma once

// Ranks' log files: where they are, how long they are kept, and how they are read.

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
