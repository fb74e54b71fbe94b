#pragma once

#include "shardwire/cli/reshard/plan_figures.hpp"
#include "shardwire/tensor/kernels/quant_format.hpp"

namespace shardwire {

/// What an estimate assumes beyond the plan.
struct plan_conditions {
  double link_gbps = 400;
  double memory_gbs = 10; ///< Gigabytes a second that `memcpy` reaches at a rank.
  /// The share of elements that change from one version to the next, if deltas are sent.
  std::optional<double> changed;
};

struct plan_estimate {
  int64_t source_bytes = 0;     ///< What the sources send.
  double transfer_seconds = 0;  ///< Through the busiest link.
  double transform_seconds = 0; ///< Quantising, and finding changes, which come before it.

  double seconds() const { return transfer_seconds + transform_seconds; }
};

struct planned_quantising {
  quant_format format{};
  double shrinkage = 1; ///< The model's bytes before quantising, over those after it.
};

plan_estimate estimate(const plan_figures& figures, const plan_conditions& given, bool with_relays,
                       std::optional<planned_quantising> quantising);

} // namespace shardwire
