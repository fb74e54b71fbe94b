#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardwire/tensor/planner.hpp"
#include "shardwire/transport/buffers/buffer.hpp"

namespace shardwire {

/// A tensor, or one rank's shard of one, for a buffer actor to hold.
struct held_tensor {
  std::string name;
  view memory;
  dims global_shape;         ///< Only with `part`.
  std::optional<shard> part; ///< Empty for a whole tensor.
  access_rights rights = access_rights::read_only;
  write_listener on_write;
  gpu_stream stream;
};

/// Everything that a buffer actor holds, in one message.
struct advertisement {
  std::vector<handle> handles;
  manifest bindings; ///< Each `buffer` is an index into `handles`.

  std::string to_bytes() const;
  static expected<advertisement> from_bytes(std::string_view bytes);
};

} // namespace shardwire
