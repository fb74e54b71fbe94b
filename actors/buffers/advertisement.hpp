#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardwire/tensor/planner.hpp"
#include "shardwire/transport/buffers/buffer.hpp"

namespace shardwire {

/// A tensor, or one rank's shard of a tensor, for a buffer actor to hold.
struct held_tensor {
  /// The name under which peers ask for it.
  std::string name;
  /// Its memory, which must have an `owner`. The buffer actor keeps it alive, and does not copy it.
  view memory;
  /// The shape of the whole tensor. It is used only with `part`.
  dims global_shape;
  /// Which part of the whole tensor `memory` holds. Leave it empty for a whole tensor.
  std::optional<shard> part;
  /// Whether peers may write to it as well as read it.
  access_rights rights = access_rights::read_only;
  /// Called for each write that asks for a notification, as `buffer_options::on_write` is.
  write_listener on_write;
  /// The tensor gets no handle until the work that is queued on this stream has finished.
  gpu_stream stream;
};

/// Describes everything that a buffer actor holds, in one message. `runtime_ref::reshard` asks for
/// it and reads the tensors. To post the reads yourself, give each source's `bindings` and your own
/// to `make_plan`, which says what to read from whom.
struct advertisement {
  /// One handle for each tensor, in the order of their names.
  std::vector<handle> handles;
  /// Which part of which tensor each handle holds. Each binding's `buffer` is an index into
  /// `handles`.
  manifest bindings;

  /// The advertisement as bytes.
  std::string to_bytes() const;

  /// Reads the result of `to_bytes`. Fails with `errc::protocol` if it cannot read the bytes, or as
  /// `handle::from_bytes` does.
  static expected<advertisement> from_bytes(std::string_view bytes);
};

} // namespace shardwire
