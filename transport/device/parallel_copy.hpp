#pragma once

#include "shardwire/transport/backend.hpp"

namespace shardwire {

/// A range of the bytes of one piece, given by its index in the transfer.
struct piece_range {
  size_t piece = 0;
  byte_range range;
};

/// Copies one chunk. Any thread.
using piece_copier = std::function<expected<void>(std::span<const piece_range>)>;

/// Shares a transfer's bytes among the workers, and stops early if it is abandoned.
/// `done` runs on the loop once no thread is copying.
void copy_in_parallel(const backend_context& context, std::shared_ptr<transfer> work,
                      piece_copier copier, callback<void> done);

/// Has GPUs copy a transfer whose pieces are all on them. `buffers` are where those start in this
/// process. `check` runs on another thread, between batches; `done` is as for `copy_in_parallel`.
void copy_on_gpu(const backend_context& context, const std::shared_ptr<transfer>& work,
                 const std::vector<std::byte*>& buffers, std::function<expected<void>()> check,
                 callback<void> done);

/// The locality of a peer whose memory the workers copy.
locality copied_by_threads(const backend_context& context, reach kind, std::string_view transport,
                           std::string reason);

/// Copies a range of a piece whose buffer starts at `buffer` in this process's address space.
expected<void> copy_mapped(const transfer& work, const piece_range& part, std::byte* buffer);

/// Asks for the start of a part that is about to be read, which the hardware cannot foresee.
void prefetch_mapped(const transfer& work, const piece_range& part, const std::byte* buffer);

} // namespace shardwire
