#pragma once

// JSON conversions for Shardwire's own types, so that they can be arguments and results of
// endpoints. Reading a value of the wrong kind throws, as nlohmann's own conversions do. A handle
// becomes an object with one key, such as "$handle", whose value is its bytes in hexadecimal.

#include "shardwire/actors/store.hpp"
#include "shardwire/actors/table_set.hpp"
#include "shardwire/base/encoding/json.hpp"
#include "shardwire/runtime/calls/call_results.hpp"
#include "shardwire/runtime/mesh/mesh_view.hpp"
#include "shardwire/runtime/mesh/rank_state.hpp"
#include "shardwire/runtime/metrics.hpp"
#include "shardwire/services/sync/publisher_handle.hpp"
#include "shardwire/transport/buffers/handle.hpp"
#include "shardwire/transport/engine/locality.hpp"

// NOLINTBEGIN(bugprone-macro-parentheses): a type cannot have any.
#define SHARDWIRE_DECLARE_JSON(type)          \
  void to_json(json& out, const type& value); \
  void from_json(const json& in, type& value)

// nlohmann's macro of this kind makes inline functions, which other files cannot link to.
#define SHARDWIRE_DEFINE_JSON(type, ...)                                       \
  void to_json(json& nlohmann_json_j, const type& nlohmann_json_t) {           \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_TO, __VA_ARGS__))   \
  }                                                                            \
  void from_json(const json& nlohmann_json_j, type& nlohmann_json_t) {         \
    NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(NLOHMANN_JSON_FROM, __VA_ARGS__)) \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace shardwire {

SHARDWIRE_DECLARE_JSON(handle);
SHARDWIRE_DECLARE_JSON(publisher_handle);
SHARDWIRE_DECLARE_JSON(tables_handle);
SHARDWIRE_DECLARE_JSON(volume_handle);
SHARDWIRE_DECLARE_JSON(store_handle);
SHARDWIRE_DECLARE_JSON(reshard_report);
SHARDWIRE_DECLARE_JSON(volume_usage);
SHARDWIRE_DECLARE_JSON(peer_id);
SHARDWIRE_DECLARE_JSON(transfer_report);
SHARDWIRE_DECLARE_JSON(locality);
SHARDWIRE_DECLARE_JSON(mesh_shape);
SHARDWIRE_DECLARE_JSON(mesh_view);
SHARDWIRE_DECLARE_JSON(rank_state);
SHARDWIRE_DECLARE_JSON(process_metrics);
SHARDWIRE_DECLARE_JSON(registered_range);

void to_json(json& out, const table_status& value);

} // namespace shardwire
