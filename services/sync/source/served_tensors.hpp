#pragma once

#include "shardwire/services/sync/source/digest_server.hpp"

namespace shardwire::sync {

/// What a lease reads: the tensors of a version, or those with some in a quantised form.
struct served_tensors {
  served_tensors(engine& transfers, std::shared_ptr<const catalog> described, buffer_set_ptr held,
                 std::vector<int64_t> write_counts, int64_t version)
      : contents(described),
        memory(held),
        digests(transfers, std::move(described), std::move(held), std::move(write_counts),
                version) {}

  std::shared_ptr<const catalog> contents;
  buffer_set_ptr memory; ///< A quantised buffer is empty until some reader has asked for it.
  digest_server digests;
  std::shared_ptr<const quantised_offer> offer; ///< Empty if nothing is quantised.
};

} // namespace shardwire::sync
