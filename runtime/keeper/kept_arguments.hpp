#pragma once

#include <set>

#include "shardwire/runtime/calls/rpc_endpoint.hpp"

namespace shardwire {

/// The bytes of constructors' attachments, for the later lives of a host's ranks. Ranks that were
/// given the same attachment share one copy. It lives on the loop.
class kept_arguments {
public:
  /// For `arguments_service`.
  expected<json> answer(const rpc_endpoint::call& asked);

  /// Lets go of the attachments of actors that a rank has stopped. Both are lists of spawn orders.
  void note_actors(int64_t rank, const json& before, const json& now);

  /// Lets go of the attachments of actors that a rank's last life did not finish making.
  void keep_only(int64_t rank, const json& actors);

private:
  struct copy {
    std::set<int64_t> ranks;
    std::set<int64_t> ranks_with_actor; ///< Their next life needs it, even if this one fails.
    int64_t size = 0;
    std::map<int64_t, std::string> chunks; ///< By position, still in CBOR.
  };

  void release(int64_t id, int64_t rank);

  std::map<int64_t, copy> copies_;
};

} // namespace shardwire
