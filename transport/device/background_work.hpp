#pragma once

#include "shardwire/base/async/future.hpp"
#include "shardwire/base/async/worker_pool.hpp"

namespace shardwire {

/// Runs `step` for each index below `count`, on as many threads as about `bytes` of work deserve.
/// A step gives how many bytes it has handled. The first failure ends the work, and a cancel does
/// not. `step` has been destroyed when the result comes.
future<void> for_each_in_background(worker_pool& workers, size_t count, int64_t bytes,
                                    std::function<expected<int64_t>(size_t)> step);

} // namespace shardwire
