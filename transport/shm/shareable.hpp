#pragma once

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// A row-major tensor in memory that peers on this host can map: the fastest path between them.
/// It takes its pages at once, huge ones if it can. Its content is unspecified. The memory has no
/// name in any file system. A forked child can read it, and its writes stay its own.
expected<view> allocate_shareable(dtype type, dims shape);

/// Blocks of so many bytes, one after another in a segment of their own. Each gives its pages back
/// when it ends.
expected<std::vector<std::shared_ptr<void>>> allocate_shareable_blocks(const dims& sizes);

} // namespace shardwire
