#pragma once

#include "shardwire/services/store/client.hpp"

namespace shardwire::storage {

/// Asks the home for room, writes into it, and commits. It is made on the caller's thread.
expected<prepared_operation> make_put(size_t home, const put_request& asked,
                                      const put_options& options, const run_id& run);

} // namespace shardwire::storage
