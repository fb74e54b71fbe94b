#pragma once

// The handles of services, and the calls of meshes, as CAF messages. `configure` registers them.

#include "shardwire/actors/messages.hpp"
#include "shardwire/actors/store.hpp"
#include "shardwire/actors/table_set.hpp"
#include "shardwire/base/encoding/json.hpp"
#include "shardwire/services/sync/publisher_handle.hpp"

namespace shardwire {

/// A call of one endpoint of a mesh's actor, with arguments as `actor_mesh::call` takes them.
struct endpoint_call {
  std::string endpoint;
  json arguments;

  std::string to_bytes() const;
  static expected<endpoint_call> from_bytes(std::string_view bytes);
};

struct endpoint_result {
  json value;

  std::string to_bytes() const;
  static expected<endpoint_result> from_bytes(std::string_view bytes);
};

std::string to_string(const endpoint_call& call);
std::string to_string(const endpoint_result& result);

/// What `find_actor` gives for an actor of a mesh whose type is a class with endpoints.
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
