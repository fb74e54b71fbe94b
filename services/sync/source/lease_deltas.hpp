#pragma once

#include "shardwire/services/sync/source/delta_log.hpp"

namespace shardwire::sync {

/// The deltas that one lease was told of, as one run of bytes.
class lease_deltas {
public:
  /// Takes the place of earlier ones, and gives the reader's answer.
  deltas assign(const delta_log::chains& chains);

  /// The memory and the request with which a `packer` serves those bytes.
  expected<std::pair<buffer_set_ptr, pack>> to_pack(const pack_deltas& asked) const;

private:
  std::vector<delta_log::delta_ptr> deltas_;
  dims ends_;
};

} // namespace shardwire::sync
