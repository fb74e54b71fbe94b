#pragma once

#include <string>

#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

/// A memfd of zeros for other processes to map. It is sealed, so that none can shrink it and give
/// the others SIGBUS. On failure the result is empty, and `errno` says why.
unique_fd sealed_memory_file(const std::string& name, size_t size);

} // namespace shardwire
