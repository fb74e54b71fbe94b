#pragma once

// What the files that launch kernels share.

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/kernels.hpp"
#include "shardwire/transport/cuda/progress_thread.hpp"
#include "shardwire/transport/cuda/work.hpp"

namespace shardwire::cuda {

inline number_format format_of(dtype type) {
  switch (type) {
    case dtype::f16: return number_format::f16;
    case dtype::bf16: return number_format::bf16;
    case dtype::f32: return number_format::f32;
    case dtype::f64: return number_format::f64;
    default: return number_format::bits;
  }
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
