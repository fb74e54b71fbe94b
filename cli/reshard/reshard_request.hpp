#pragma once

#include <string>

#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

struct layout_pair {
  layout from;
  layout to;
};

/// What `reshard` and `plan` are asked about, as the user wrote it.
struct reshard_request {
  std::string model;
  std::string from;
  std::string to;
  std::string type; ///< Empty: every tensor keeps its dtype, unless a layout file says otherwise.
  std::string device = "cpu";
  dims heads;           ///< The numbers of query heads and of key/value heads, or none.
  std::string quantize; ///< A format's name, or empty.

  /// The model that the destinations hold, which is the same unless it is quantised.
  expected<checkpoint> result_of(const checkpoint& opened) const;

  /// `from` is of the first model, and `to` of the second.
  expected<layout_pair> resolve(const checkpoint& opened, const checkpoint& result) const;
};

} // namespace shardwire
