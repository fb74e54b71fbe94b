#include "shardwire/actors/remote/links.hpp"

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {

links::links(caf::actor_system& system, std::shared_ptr<link_table> table, duration timeout,
             std::shared_ptr<logger> log)
    : timeout_(timeout),
      table_(std::move(table)),
      router_(std::make_shared<actor_router>(system, table_, std::move(log))) {}

void links::open() {
  auto answer = [this](const link_ptr& from, uint64_t request, const std::string& name) {
    from->reply(topic::names, request, encode(router_->introduce(from, named(name))));
    return true;
  };
  table_->loop()->run_and_wait([&] {
    router_->open();
    table_->serve(topic::names, {answer});
  });
}

void links::close() {
  auto flushed = start_on(*table_->loop(), [this] {
    error reason{errc::cancelled, "the runtime has ended"};
    searches_.cancel(reason);
    auto closed = table_->close();
    router_->close(reason);
    return closed;
  });
  static_cast<void>(flushed.get());
  router_->release_actors();
  std::unique_lock lock{names_mutex_};
  auto released = std::exchange(names_, {});
  lock.unlock();
}

void links::name_actor(const std::string& name, const caf::actor& actor) {
  std::unique_lock lock{names_mutex_};
  auto replaced = std::exchange(names_[name], caf::actor_cast<caf::strong_actor_ptr>(actor));
  lock.unlock();
  actor->attach_functor([weak = weak_from_this(), name, id = actor.id()] {
    auto self = weak.lock();
    if (!self)
      return;
    decltype(names_)::node_type ended;
    std::lock_guard held{self->names_mutex_};
    if (auto found = self->names_.find(name);
        found != self->names_.end() && found->second->id() == id)
      ended = self->names_.extract(found);
  });
}

caf::strong_actor_ptr links::named(const std::string& name) {
  std::lock_guard lock{names_mutex_};
  auto found = names_.find(name);
  return found != names_.end() ? found->second : nullptr;
}

future<caf::actor> links::find_actor(const peer_id& peer, const std::string& name) {
  return start_on(*table_->loop(), [self = shared_from_this(), peer, name] {
    return self->searches_.add(self->search(peer, name));
  });
}

future<caf::actor> links::search(peer_id peer, std::string name) {
  auto self = shared_from_this();
  SHARDWIRE_AWAIT(
      found, with_deadline(look_up(peer, name), 2 * timeout_, detail::timed_out(2 * timeout_)));
  if (found && *found)
    co_return caf::actor_cast<caf::actor>(*found);
  auto failure =
      found ? make_failure(errc::not_found,
                           "no actor there is named '{}'; call name_actor in that process first",
                           name)
            : found.error();
  if (failure.peer.empty())
    failure.peer = to_string(peer);
  co_return unexpected{failure};
}

future<caf::strong_actor_ptr> links::look_up(peer_id peer, std::string name) {
  SHARDWIRE_CO_TRY(link, table_->connect(peer));
  if (link->incarnation() == table_->self().incarnation)
    co_return named(name);
  while (true) {
    SHARDWIRE_AWAIT(said, link->request(topic::names, name, peer_link::if_frozen::wait));
    if (said || said.error().code != errc::unavailable) {
      SHARDWIRE_CO_TRY(actor, said.and_then(decode_as<std::optional<link_frames::actor_ref>>));
      co_return actor ? router_->resolve(link, *actor) : nullptr;
    }
    SHARDWIRE_CO_CHECK(sleep_for(std::chrono::milliseconds{20})); // Its runtime is still starting.
  }
}

} // namespace shardwire
