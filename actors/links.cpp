#include "shardwire/actors/links.hpp"

#include "shardwire/tensor/fail.hpp"

namespace shardwire {

links::links(caf::actor_system& system, std::shared_ptr<event_loop> loop, gateway& door,
             duration timeout, std::shared_ptr<logger> log)
    : loop_(std::move(loop)),
      timeout_(timeout),
      table_(std::make_shared<link_table>(*loop_, door, timeout)),
      router_(std::make_shared<actor_router>(system, loop_, table_, door.self().incarnation,
                                             std::move(log))) {}

void links::open() {
  loop_->run_and_wait([this] {
    table_->open({std::bind_front(&links::receive, this), std::bind_front(&links::lose, this)});
  });
}

void links::close() {
  auto flushed = future<void>::of({});
  loop_->run_and_wait([&] {
    closed_ = true;
    error reason{errc::cancelled, "the runtime has ended"};
    while (!searches_.empty())
      conclude(searches_.begin()->first, unexpected{reason});
    flushed = table_->close();
    router_->close(reason);
  });
  flushed.wait_for(std::chrono::seconds{5});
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
  promise<caf::actor> result;
  loop_->post([self = shared_from_this(), peer, name, result] {
    if (self->closed_)
      return;
    auto ticket = ++self->last_ticket_;
    auto limit = 2 * self->timeout_;
    auto give_up = [own = self.get(), ticket, limit] {
      own->conclude(ticket, unexpected{detail::timed_out(limit)});
    };
    self->searches_[ticket] = {peer, name, result, nullptr, timer{*self->loop_, limit, give_up}};
    self->pursue(ticket);
  });
  return result.get_future();
}

void links::pursue(uint64_t ticket) {
  auto connected = [weak = weak_from_this(), ticket](const expected<link_ptr>& link) {
    auto self = weak.lock();
    if (!self || !self->searches_.contains(ticket))
      return;
    auto& wanted = self->searches_[ticket];
    if (!link && link.error().code == errc::unavailable) { // Its runtime is still starting.
      wanted.retry = timer{*self->loop_, std::chrono::milliseconds{20},
                           [own = self.get(), ticket] { own->pursue(ticket); }};
    } else if (!link) {
      self->conclude(ticket, unexpected{link.error()});
    } else if (!*link) {
      self->conclude(ticket, self->named(wanted.name));
    } else {
      wanted.link = *link;
      wanted.peer.incarnation = wanted.link->incarnation();
      wanted.link->send(encode_variant(link_frames::frame{link_frames::find{ticket, wanted.name}}));
    }
  };
  table_->connect(peer_id{searches_.at(ticket).peer}, connected);
}

void links::conclude(uint64_t ticket, expected<caf::strong_actor_ptr> outcome) {
  auto ended = searches_.extract(ticket);
  if (!ended)
    return;
  const auto& wanted = ended.mapped();
  if (outcome && *outcome)
    return wanted.result.set(caf::actor_cast<caf::actor>(*outcome));
  auto failure = outcome ? make_failure(errc::not_found,
                                        "no actor there is named '{}'; call name_actor there first",
                                        wanted.name)
                         : outcome.error();
  failure.peer = to_string(wanted.peer);
  wanted.result.set(unexpected{failure});
}

bool links::receive(const link_ptr& from, std::string_view bytes) {
  auto frame = decode_variant<link_frames::frame>(bytes);
  if (!frame)
    return false;
  auto handle = [&]<class Frame>(Frame& one) {
    if constexpr (std::is_same_v<Frame, link_frames::find>)
      router_->send_found(from, one.ticket, named(one.name));
    else if constexpr (std::is_same_v<Frame, link_frames::found>)
      conclude(one.ticket, one.actor ? router_->resolve(from, *one.actor) : nullptr);
    else
      router_->receive(from, one);
  };
  std::visit(handle, *frame);
  return true;
}

void links::lose(const link_ptr& link, const error& reason) {
  router_->lose(link, reason);
  std::vector<uint64_t> failed;
  for (const auto& [ticket, wanted] : searches_)
    if (wanted.link == link)
      failed.push_back(ticket);
  for (auto ticket : failed)
    conclude(ticket, unexpected{reason});
}

} // namespace shardwire
