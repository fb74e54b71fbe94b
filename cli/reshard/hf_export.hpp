#pragma once

#include "shardwire/cli/commands.hpp"

namespace shardwire {

/// `shardwire reshard --format hf`. It starts no ranks: the model passes from file to file through
/// a small buffer, and is then verified. Gives what `--json` prints.
expected<json> export_hf_folder(const reshard_arguments& arguments, const settings& options,
                                progress_bar& bar);

} // namespace shardwire
