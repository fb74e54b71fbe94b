#pragma once

#include <caf/actor.hpp>

#include "shardwire/base/async/future.hpp"
#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/transport/device/gpu.hpp"
#include "shardwire/transport/engine/counters.hpp"

namespace shardwire {

class service_host;

/// Options of `runtime_ref::reshard`.
struct reshard_options {
  /// Globs of the tensors that the sources hold and that are not to be read. Any other tensor that
  /// has no destination is an `errc::plan`.
  std::vector<std::string> ignore;
  /// The time allowed for the whole call. The default is `settings::timeout`.
  std::optional<duration> timeout;
  /// Nothing is written until the work that is queued on this stream has finished.
  gpu_stream stream;
};

/// Internal. Implements `runtime_ref::reshard`.
expected<future<transfer_report>> start_reshard(service_host& host, std::vector<caf::actor> sources,
                                                const weights& into,
                                                const reshard_options& options);

} // namespace shardwire
