#pragma once

#include <span>

#include "shardwire/tensor/quantised/quantisation.hpp"

namespace shardwire {

/// Works out each weight's shape and its parts' axes, or else gives it an obstacle.
void describe_formats(const checkpoint& model, std::span<quantised_weight> weights);

/// The obstacle of a weight in a format that cannot be cut.
std::string unknown_format(std::string_view name);

} // namespace shardwire
