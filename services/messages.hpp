#pragma once

/// Each publisher, subscriber and store volume is a CAF actor with a thread of its own. `actor_of`
/// gives its typed handle, which you can name with `runtime_ref::name_actor`, monitor, and send
/// requests to from any process. For example,
/// `ask<int64_t>(actor_of(subscriber), sync::pull_version{})` starts a pull.
///
/// A failure is a `caf::error`, which `from_caf` converts. The messages that are listed here are
/// the public ones. The actors' other messages are Shardwire's own protocols, which may change in
/// any release. `shardwire.hpp` does not include this header.

#include "shardwire/actors/messages.hpp"
#include "shardwire/services/host/service.hpp"
#include "shardwire/services/store/protocol.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/services/sync/publisher.hpp"
#include "shardwire/services/sync/subscriber.hpp"
#include "shardwire/services/tables/ballot.hpp"

namespace shardwire {

/// The typed handle of a publisher's actor. It answers these requests with `caf::ok_atom`:
///
/// - `sync::publish_version{version}` works like `publisher::publish`, with the default stream. It
///   fails with `errc::invalid_argument` if the publisher was made from a function and not a list.
/// - `sync::retract_version{}` works like `publisher::retract`.
using publisher_actor = interface_of<sync::publisher_request, sync::request>::type;

/// The typed handle of a subscriber's actor. It answers these requests with the version, as an
/// `int64_t`, and uses the default stream and `settings::timeout`:
///
/// - `sync::pull_version{version, is_staging}` works like `subscriber::pull`, or like
///   `subscriber::stage` if `is_staging` is true. Both fields may be left out.
/// - `sync::commit_stage{}` works like `subscriber::commit`.
using subscriber_actor = interface_of<sync::subscriber_request, sync::request>::type;

/// The typed handle of a store volume's actor. It answers `storage::has_key{.key = key}` with a
/// `bool` that says whether the key has a value. Ask the volume that `store::home_of` names.
using volume_actor = interface_of<storage::request>::type;

/// The actor behind a publisher, a subscriber or a volume, or an empty handle once that has closed.
/// Any thread may call it. Drop the handle before the actor system ends.
publisher_actor actor_of(const publisher& service);
subscriber_actor actor_of(const subscriber& service);
volume_actor actor_of(const store_volume& service);

/// Internal. `configure` calls it.
void register_service_types(caf::actor_system_config& config);

// CAF looks for `inspect` in a message's own namespace.

namespace sync {
using shardwire::inspect;
}

namespace storage {
using shardwire::inspect;
}

namespace tables {
using shardwire::inspect;
}

} // namespace shardwire

// New types go at the end.
CAF_BEGIN_TYPE_ID_BLOCK(shardwire_services, caf::id_block::shardwire::end)
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::describe))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::want))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::renew))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::release))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::confirm))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::confirm_part))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::ask_handles))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::pack))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::join))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::ask_digests))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::group_progress))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::description))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::parked))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::grant))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::ended))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::handles))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::packed))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::joined))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::digests))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::group_state))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::publish_version))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::retract_version))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::pull_version))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::commit_stage))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::begin_put))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::commit_put))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::look_up))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::let_go))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::withdraw))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::erase_key))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::has_key))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::list_keys))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::ask_usage))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::reserve))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::seal))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::retire))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::free_blob))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::digest_boxes))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::await_end))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::storage_map))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::record))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::key_list))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::reserved_blob))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::storage::digest_list))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::volume_usage))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::tables::vote_message))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::measure))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::measured))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::quantise))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::quantised))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::ask_deltas))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::deltas))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::pack_deltas))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::ask_stripe))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::stripe_order))
CAF_ADD_TYPE_ID(shardwire_services, (shardwire::sync::ask_latest))
CAF_END_TYPE_ID_BLOCK(shardwire_services)
