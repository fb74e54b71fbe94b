#pragma once

/// After `configure`, these types can be sent in CAF messages.
///
/// - To any process: `advertisement`, `error`, `group_locality`, `handle`, `locality`, `peer_id`,
///   `transfer_report` and `write_notice`.
/// - Only within one process, because they refer to its memory: `buffer`, `held_tensors` and
///   `view`.
///
/// Shardwire's CAF type ids start at the CMake option `SHARDWIRE_FIRST_TYPE_ID`, which is 3000 by
/// default, and it may use 100 of them.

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

/// Internal. A message for the registration actor.
using registration_request_ptr = std::shared_ptr<registration_request>;

/// Internal. A function for one of Shardwire's own actors to run.
struct actor_task {
  std::function<void()> run;
};

/// Internal. A message for the registration actor, for services, and for the actors of meshes.
using actor_task_ptr = std::shared_ptr<actor_task>;

/// The tensors that one `put_atom` message gives to a buffer actor.
using held_tensors = std::vector<held_tensor>;

/// Internal. A type that CAF serialises through its `to_bytes` and `from_bytes`.
template <class T>
concept has_own_bytes = requires(const T& value) {
  T::from_bytes(value.to_bytes());
};

/// Internal. A type that CAF serialises through its `fields`.
template <class T>
concept has_wire_bytes = std::is_same_v<T, error> ||
    (!has_own_bytes<T> &&
     requires(const T& value, wire_writer& visit) { T::fields(value, visit); });

/// Internal. CAF calls it.
template <class Inspector, has_own_bytes T>
auto inspect(Inspector& inspector, T& value) {
  return compat::inspect_bytes(
      inspector, [&] { return value.to_bytes(); },
      [&](const std::string& bytes) {
        return T::from_bytes(bytes).map([&](T loaded) { value = std::move(loaded); }).has_value();
      });
}

/// Internal. CAF calls it.
template <class Inspector, has_wire_bytes T>
auto inspect(Inspector& inspector, T& value) {
  if constexpr (compat::is_printer<Inspector>)
    return compat::print(inspector, caf::type_name<T>::value, text_of_fields(value));
  else
    return compat::inspect_bytes(
        inspector, [&] { return encode(value); },
        [&](const std::string& bytes) { return decode(bytes, value); });
}

/// Wraps `failure` in a `caf::error`, so that an actor can answer a request with it. The result is
/// a `caf::sec::runtime_error` from which `from_caf` recovers the original, in any process.
caf::error to_caf(const error& failure);

/// Converts a `caf::error`. One that `to_caf` made gives the original error. Of CAF's own errors, a
/// request's timeout becomes `errc::deadline`, a receiver that has ended or is unreachable becomes
/// `errc::peer_lost`, and any other becomes `errc::actor`.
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
