#pragma once

// Memory can be freed and mapped again at the same address while a view of it lives. A registration
// or a peer's import then still holds the old pages.

#include "shardwire/transport/memory/registration.hpp"

namespace shardwire {

/// In order from best to worst.
enum class page_state : uint8_t { same, unknown, replaced };

/// The driver's allocations that make up a range. Empty for host memory.
std::vector<gpu_block> gpu_blocks_in(const memory_range& range);

/// Whether a part of a region still has the pages that it had when the region was made. That is
/// unknown for ordinary host memory that a NIC holds. It asks the driver about GPU memory.
page_state check_pages(const region& home, address_range range);
page_state check_pages(const pin& memory);

/// Equal for two pins of GPU memory only if they lie in the very same allocations.
uint64_t gpu_identity(const pin& memory);

} // namespace shardwire
