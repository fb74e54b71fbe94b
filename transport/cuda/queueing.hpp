#pragma once

// What the files that launch kernels share.

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/kernels.hpp"
#include "shardwire/transport/cuda/progress_thread.hpp"
#include "shardwire/transport/cuda/work.hpp"

namespace shardwire::cuda {

inline constexpr int64_t block_threads = 256;

/// The grid of a kernel whose threads each take every so many units.
inline int64_t blocks_for(int64_t units) {
  constexpr int64_t most_blocks = 4096;
  return std::min((units + block_threads - 1) / block_threads, most_blocks);
}

inline future<kernel_set> kernels_in(context home) {
  auto own = context_state::of(home);
  return own ? (*own)->kernels() : future<kernel_set>::of(unexpected{own.error()});
}

/// Queues work on a lane of the current context, and marks its end.
template <class Work>
expected<stream_event> queue(context home, lane where, Work work) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  SHARDWIRE_TRY(shop, context_state::of(home));
  SHARDWIRE_TRY(stream, shop->stream(static_cast<size_t>(where)));
  auto end = work(stream).and_then([&, on = stream] { return stream_event::at_end_of(on, home); });
  if (!end) // Part of it may be queued, with nothing to say when it has ended.
    api().cuStreamSynchronize(stream);
  return end;
}

} // namespace shardwire::cuda
