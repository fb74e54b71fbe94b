#pragma once

/// Shareable memory is host memory that other processes of the same user on this host can map. It
/// is the fastest path between them, since they copy it with no system call. It also works where
/// ordinary memory is out of reach, as under Yama or across pid namespaces.

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// Allocates a row-major tensor of that `type` and `shape` in shareable memory. Its content is
/// unspecified. It lasts until the last copy of the view's `owner` is gone. It needs no runtime,
/// and any thread may call it.
///
/// It takes its pages at once, huge ones if it can, unless it is as large as half of the host's
/// memory. Tensors of up to 16 MiB share segments, and a larger one has its own. The memory has no
/// name in any file system, so a crash leaves nothing behind. A forked child can read it, but the
/// child's writes stay its own.
///
/// Fails with `errc::invalid_argument` if the shape is not valid, and with `errc::limit` if the
/// process is out of file descriptors or address space, or the size exceeds `ulimit -f`.
expected<view> allocate_shareable(dtype type, dims shape);

/// Internal. Allocates blocks with those sizes in bytes, one after another in a segment of their
/// own. Each gives its pages back when it is released.
expected<std::vector<std::shared_ptr<void>>> allocate_shareable_blocks(const dims& sizes);

} // namespace shardwire
