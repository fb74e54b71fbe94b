#pragma once

#include "shardwire/services/store/client.hpp"

namespace shardwire::storage {

/// Asks the home for the record, plans, and reads. It is made on the caller's thread, and fills
/// `result` before it succeeds.
expected<prepared_operation> make_get(size_t home, get_request asked, const get_options& options,
                                      std::shared_ptr<stored_value> result);

} // namespace shardwire::storage
