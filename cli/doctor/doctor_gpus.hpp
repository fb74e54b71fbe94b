#pragma once

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/settings.hpp"

namespace shardwire {

/// Each GPU, and the routes that a trial on its memory took. `options` must be those of a trial.
json describe_gpus(const settings& options);

void print_gpus(const json& gpus);

} // namespace shardwire
