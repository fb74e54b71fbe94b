#pragma once

/// After `configure`, a `publisher_handle`, a `store_handle`, a `tables_handle` and the two types
/// below can be sent in CAF messages, to any process.

#include "shardwire/actors/messages.hpp"
#include "shardwire/actors/store.hpp"
#include "shardwire/actors/table_set.hpp"
#include "shardwire/base/encoding/json.hpp"
#include "shardwire/services/sync/publisher_handle.hpp"

namespace shardwire {

/// A CAF request that calls one endpoint of a mesh's actor.
struct endpoint_call {
  /// The endpoint's name.
  std::string endpoint;
  /// Its arguments, as `actor_mesh::call` takes them.
  json arguments;

  /// The call as bytes.
  std::string to_bytes() const;

  /// Reads the result of `to_bytes`. Fails with `errc::protocol` if it cannot read the bytes.
  static expected<endpoint_call> from_bytes(std::string_view bytes);
};

/// The answer to an `endpoint_call`.
struct endpoint_result {
  /// What the endpoint returned.
  json value;

  /// The result as bytes, in CBOR.
  std::string to_bytes() const;

  /// Reads the result of `to_bytes`. Fails with `errc::protocol` if it cannot read the bytes.
  static expected<endpoint_result> from_bytes(std::string_view bytes);
};

/// A short text for logs, in which long values are cut off.
std::string to_string(const endpoint_call& call);
std::string to_string(const endpoint_result& result);

/// The typed handle of a mesh's actor whose type is a class with endpoints. It answers an
/// `endpoint_call` with an `endpoint_result`.
using mesh_actor = caf::typed_actor<compat::signature<endpoint_result, endpoint_call>>;

} // namespace shardwire

// New types go at the end. The ids before these are left to the layers below.
CAF_BEGIN_TYPE_ID_BLOCK(shardwire_runtime, SHARDWIRE_FIRST_TYPE_ID + 90)
CAF_ADD_TYPE_ID(shardwire_runtime, (shardwire::publisher_handle))
CAF_ADD_TYPE_ID(shardwire_runtime, (shardwire::store_handle))
CAF_ADD_TYPE_ID(shardwire_runtime, (shardwire::tables_handle))
CAF_ADD_TYPE_ID(shardwire_runtime, (shardwire::endpoint_call))
CAF_ADD_TYPE_ID(shardwire_runtime, (shardwire::endpoint_result))
CAF_END_TYPE_ID_BLOCK(shardwire_runtime)
