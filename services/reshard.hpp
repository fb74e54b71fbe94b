#pragma once

#include <caf/actor.hpp>

#include "shardwire/base/async/future.hpp"
#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/transport/device/gpu.hpp"
#include "shardwire/transport/engine/counters.hpp"

namespace shardwire {

class service_host;

struct reshard_options {
  /// Globs of tensors that the sources hold and that are not to be read.
  std::vector<std::string> ignore;
  /// The default is `settings::timeout`.
  std::optional<duration> timeout;
  gpu_stream stream;
};

/// For `runtime_ref::reshard`.
expected<future<transfer_report>> start_reshard(service_host& host, std::vector<caf::actor> sources,
                                                const weights& into,
                                                const reshard_options& options);

} // namespace shardwire
