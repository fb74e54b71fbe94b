#pragma once

// Shardwire's types as CAF messages. `configure` registers them.

#include "shardwire/actors/buffers/advertisement.hpp"
#include "shardwire/actors/compat.hpp"
#include "shardwire/base/async/future.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/encoding/wire_text.hpp"
#include "shardwire/transport/buffers/buffer.hpp"
#include "shardwire/transport/engine/counters.hpp"
#include "shardwire/transport/engine/locality.hpp"

namespace shardwire {

struct registration_request;

/// For the registration actor alone.
using registration_request_ptr = std::shared_ptr<registration_request>;

struct actor_task {
  std::function<void()> run;
};

/// For Shardwire's own actors alone: the registration actor, services, and those of meshes.
using actor_task_ptr = std::shared_ptr<actor_task>;

using held_tensors = std::vector<held_tensor>;

template <class T>
concept has_own_bytes = requires(const T& value) {
  T::from_bytes(value.to_bytes());
};

template <class T>
concept has_wire_bytes = std::is_same_v<T, error> ||
    (!has_own_bytes<T> &&
     requires(const T& value, wire_writer& visit) { T::fields(value, visit); });

template <class Inspector, has_own_bytes T>
auto inspect(Inspector& inspector, T& value) {
  return compat::inspect_bytes(
      inspector, [&] { return value.to_bytes(); },
      [&](const std::string& bytes) {
        return T::from_bytes(bytes).map([&](T loaded) { value = std::move(loaded); }).has_value();
      });
}

template <class Inspector, has_wire_bytes T>
auto inspect(Inspector& inspector, T& value) {
  if constexpr (compat::is_printer<Inspector>)
    return compat::print(inspector, caf::type_name<T>::value, text_of_fields(value));
  else
    return compat::inspect_bytes(
        inspector, [&] { return encode(value); },
        [&](const std::string& bytes) { return decode(bytes, value); });
}

/// As a `caf::sec::runtime_error` that carries the typed error.
caf::error to_caf(const error& failure);

error from_caf(const caf::error& failure);

} // namespace shardwire

// These stay within a process.
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(shardwire::actor_task_ptr)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(shardwire::buffer)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(shardwire::held_tensors)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(shardwire::registration_request_ptr)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(shardwire::view)

// New types go at the end. SHARDWIRE_FIRST_TYPE_ID is a CMake option.
CAF_BEGIN_TYPE_ID_BLOCK(shardwire, SHARDWIRE_FIRST_TYPE_ID)
CAF_ADD_TYPE_ID(shardwire, (shardwire::advertisement))
CAF_ADD_TYPE_ID(shardwire, (shardwire::buffer))
CAF_ADD_TYPE_ID(shardwire, (shardwire::error))
CAF_ADD_TYPE_ID(shardwire, (shardwire::group_locality))
CAF_ADD_TYPE_ID(shardwire, (shardwire::handle))
CAF_ADD_TYPE_ID(shardwire, (shardwire::held_tensors))
CAF_ADD_TYPE_ID(shardwire, (shardwire::locality))
CAF_ADD_TYPE_ID(shardwire, (shardwire::peer_id))
CAF_ADD_TYPE_ID(shardwire, (shardwire::registration_request_ptr))
CAF_ADD_TYPE_ID(shardwire, (shardwire::transfer_report))
CAF_ADD_TYPE_ID(shardwire, (shardwire::view))
CAF_ADD_TYPE_ID(shardwire, (shardwire::write_notice))
CAF_ADD_TYPE_ID(shardwire, (shardwire::actor_task_ptr))
CAF_END_TYPE_ID_BLOCK(shardwire)
