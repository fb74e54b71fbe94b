#pragma once

// The part of the reports of `reshard` and `plan` that is about the model and its layouts.

#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// An object with `replicated`, `unmatched_rules` and `missing_tensors`.
json report_on_model(const checkpoint& model, const layout& from, const layout& to);

/// Prints those three members of a summary, with one line for the same tensor of all layers.
void print_model_report(const json& summary);

} // namespace shardwire
