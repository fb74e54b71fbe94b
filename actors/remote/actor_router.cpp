#include "shardwire/actors/remote/actor_router.hpp"

#include <caf/actor_registry.hpp>

#include "shardwire/actors/inline_actor.hpp"
#include "shardwire/actors/messages.hpp"
#include "shardwire/actors/remote/remote_actor_proxy.hpp"

namespace shardwire {

/// Holds the router's mutex while one frame is made and sent. That way the peer hears of an actor's
/// end only after that actor's messages.
class actor_router::outgoing {
public:
  outgoing(actor_router& router, link_ptr link)
      : router_(router), link_(std::move(link)), lock_(router.mutex_) {}

  /// The id under which the peer reaches an actor through this runtime.
  caf::actor_id share(const caf::strong_actor_ptr& actor) {
    auto id = actor->id();
    if (actor->node() != router_.system_.node())
      id = router_.aliases_.try_emplace(actor.get(), router_.system_.next_actor_id()).first->second;
    auto& entry = router_.exports_[id];
    if (!entry.actor) {
      entry.actor = actor;
      if (dynamic_cast<has_own_deadlines*>(actor->get()) != nullptr)
        entry.lane = ++router_.last_lane_;
      added_.emplace_back(id, actor);
    }
    return id;
  }

  /// The same for the frame's sender, of whose end the peer then hears without asking.
  caf::actor_id share_sender(const caf::strong_actor_ptr& actor) {
    auto id = share(actor);
    auto& entry = router_.exports_[id];
    if (!entry.watchers.contains(link_))
      entry.watchers.insert(link_);
    lane = entry.lane;
    return id;
  }

  /// A proxy is passed on as its actor's own address, so that the peer reaches that directly.
  link_frames::actor_ref refer_to(const caf::strong_actor_ptr& actor) {
    if (const auto* proxy = remote_actor_proxy::of(actor))
      return {proxy->link->address(), proxy->remote_id};
    return {{router_.incarnation_}, share(actor)};
  }

  /// It takes the bytes, and leaves the handles for the caller to release after the mutex.
  link_frames::content content_of(message_codec::saved_message& saved) {
    link_frames::content body{std::move(saved.bytes)};
    for (const auto& [offset, id, actor] : saved.handles)
      body.handles[offset] =
          actor ? refer_to(actor) : link_frames::actor_ref{{router_.incarnation_}, id};
    return body;
  }

  void unlock() { lock_.unlock(); }

  void send(const link_frames::frame& frame) {
    link_->send(topic::actors, encode_variant(frame), 0, lane);
    finish();
  }

  void finish() {
    unlock();
    for (const auto& [id, actor] : added_)
      actor->get()->attach_functor(
          [weak = router_.weak_from_this(), id = id](const caf::error& reason) {
            if (auto router = weak.lock())
              router->end_export(id, reason);
          });
  }

  uint32_t lane = 0;

private:
  actor_router& router_;
  link_ptr link_;
  std::vector<std::pair<caf::actor_id, caf::strong_actor_ptr>> added_;
  std::unique_lock<std::mutex> lock_;
};

actor_router::actor_router(caf::actor_system& system, std::shared_ptr<link_table> table,
                           std::shared_ptr<logger> log)
    : system_(system),
      table_(std::move(table)),
      incarnation_(table_->self().incarnation),
      log_(std::move(log)),
      codec_(system) {}

void actor_router::open() {
  auto take = [this](const link_ptr& from, uint64_t, const std::string& bytes) {
    auto frame = decode_variant<link_frames::frame>(bytes);
    if (frame)
      std::visit([&](auto& one) { receive(from, one); }, *frame);
    return frame.has_value();
  };
  table_->serve(topic::actors, {take, std::bind_front(&actor_router::lose, this),
                                std::bind_front(&actor_router::note_frozen, this),
                                std::bind_front(&actor_router::release, this)});
}

void actor_router::forward(remote_actor_proxy& to, caf::mailbox_element_ptr element) {
  auto saved = codec_.save(*element);
  if (!saved) {
    saved.error().peer = to_string(to.link->address());
    return report_undelivered(element->sender, to.ctrl(), element->mid, saved.error());
  }
  outgoing out{*this, to.link};
  if (to.failure) {
    out.unlock();
    return to.refuse(*element);
  }
  // Even a proxy is shared as a sender, so that the answer to a delegated request comes back here.
  auto sender = element->sender ? out.share_sender(element->sender) : 0;
  if (sender != 0 && element->mid.is_request()) {
    auto response = element->mid.response_id().integer_value();
    if (exports_[sender].requests.try_emplace(response, &to).second)
      to.open_requests[{sender, response}] = out.lane == 0 ? to.link->watch() : nullptr;
  }
  out.send(link_frames::message{sender, to.remote_id, element->mid.integer_value(),
                                out.content_of(*saved)});
}

/// Whoever waits for an answer gets the error in its place.
void actor_router::report_undelivered(const caf::strong_actor_ptr& sender,
                                      const caf::strong_actor_ptr& receiver, caf::message_id id,
                                      const error& reason) {
  if (id.is_response())
    receiver->enqueue(compat::make_element(sender, id, caf::make_message(to_caf(reason))), nullptr);
  else if (sender && id.is_request())
    send_response(sender, id, caf::make_message(to_caf(reason)));
  else
    log_->warn("a message to an actor was dropped: " + to_string(reason));
}

void actor_router::receive(const link_ptr& from, link_frames::message& frame) {
  caf::message_id id{frame.message_id};
  auto sender = frame.sender != 0 ? proxy_for(from, frame.sender) : nullptr;
  caf::strong_actor_ptr receiver;
  {
    std::lock_guard lock{mutex_};
    if (auto found = exports_.find(frame.receiver); found != exports_.end()) {
      receiver = found->second.actor;
      if (auto answered = found->second.requests.extract(frame.message_id))
        answered.mapped()->open_requests.erase({frame.receiver, frame.message_id});
    }
  }
  if (!receiver) {
    if (sender && id.is_request())
      send_response(sender, id,
                    caf::make_message(caf::make_error(caf::sec::request_receiver_down)));
    return;
  }
  auto element = load(from, std::move(frame.body));
  if (!element)
    return report_undelivered(sender, receiver, id, element.error());
  (*element)->sender = std::move(sender);
  (*element)->mid = id;
  receiver->enqueue(std::move(*element), nullptr);
}

expected<caf::mailbox_element_ptr> actor_router::load(const link_ptr& from,
                                                      link_frames::content body) {
  message_codec::saved_message saved{std::move(body.bytes)};
  for (const auto& [offset, named] : body.handles) {
    auto actor = resolve(from, named);
    bool is_own = named.owner.incarnation == incarnation_;
    saved.handles.push_back({offset, is_own ? named.id : actor->id(), actor});
  }
  return codec_.load(std::move(saved));
}

caf::strong_actor_ptr actor_router::resolve(const link_ptr& from,
                                            const link_frames::actor_ref& actor) {
  if (actor.owner.incarnation == incarnation_)
    return exported(actor.id);
  auto link = actor.owner.incarnation == from->incarnation() ? from : table_->link_to(actor.owner);
  if (!proxies_[link].contains(actor.id))
    link->send(topic::actors, encode_variant(link_frames::frame{link_frames::monitor{actor.id}}));
  auto proxy = proxy_for(link, actor.id);
  if (auto ended = link->why_ended()) // A search may go on just after its link was lost.
    lose(link, *ended);
  return proxy;
}

caf::strong_actor_ptr actor_router::exported(caf::actor_id id) {
  std::lock_guard lock{mutex_};
  auto found = exports_.find(id);
  return found != exports_.end() ? found->second.actor : nullptr;
}

caf::strong_actor_ptr actor_router::proxy_for(const link_ptr& link, caf::actor_id id) {
  auto& proxy = proxies_[link][id];
  if (!proxy) {
    caf::actor_config config;
    proxy = caf::make_actor<remote_actor_proxy, caf::strong_actor_ptr>(
        system_.next_actor_id(), system_.node(), &system_, config, weak_from_this(), link, id);
  }
  return proxy;
}

std::optional<link_frames::actor_ref> actor_router::introduce(const link_ptr& to,
                                                              const caf::strong_actor_ptr& actor) {
  outgoing out{*this, to};
  auto named = actor ? std::optional{out.refer_to(actor)} : std::nullopt;
  out.finish();
  return named;
}

void actor_router::receive(const link_ptr& from, const link_frames::monitor& frame) {
  std::unique_lock lock{mutex_};
  if (auto found = exports_.find(frame.actor); found != exports_.end()) {
    found->second.watchers.insert(from);
    return;
  }
  lock.unlock();
  send_down(from, frame.actor, caf::make_error(caf::exit_reason::unknown));
}

void actor_router::end_export(caf::actor_id id, const caf::error& reason) {
  std::unique_lock lock{mutex_};
  auto ended = exports_.extract(id);
  if (!ended)
    return;
  aliases_.erase(ended.mapped().actor.get());
  for (auto [response, proxy] : ended.mapped().requests)
    proxy->open_requests.erase({id, response});
  lock.unlock();
  for (const auto& watcher : ended.mapped().watchers)
    if (auto link = watcher.lock())
      send_down(link, id, reason, ended.mapped().lane);
}

void actor_router::send_down(const link_ptr& to, caf::actor_id id, const caf::error& reason,
                             uint32_t lane) {
  std::optional<message_codec::saved_message> saved;
  if (reason) {
    auto bytes = codec_.save(*compat::make_element(nullptr, {}, caf::make_message(reason)));
    if (!bytes)
      return send_down(to, id, to_caf(bytes.error()), lane);
    saved = std::move(*bytes);
  }
  outgoing out{*this, to};
  out.lane = lane;
  out.send(link_frames::down{id, saved ? std::optional{out.content_of(*saved)} : std::nullopt});
}

void actor_router::receive(const link_ptr& from, link_frames::down& frame) {
  caf::error reason;
  if (frame.reason) {
    auto element = load(from, std::move(*frame.reason));
    if (!element)
      reason = to_caf(element.error());
    else if ((*element)->content().match_elements<caf::error>())
      reason = (*element)->content().get_as<caf::error>(0);
  }
  auto ended = proxies_[from].extract(frame.actor);
  if (ended)
    end_proxy(ended.mapped(), {errc::peer_lost, from_caf(reason).cause, to_string(from->address())},
              reason);
}

void actor_router::fail_requests(remote_actor_proxy& to, const error& failure, bool is_final) {
  std::vector<std::pair<caf::strong_actor_ptr, uint64_t>> unanswered;
  {
    std::lock_guard lock{mutex_};
    if (is_final)
      to.failure = to_caf(failure);
    std::erase_if(to.open_requests, [&](const auto& open) {
      if (!is_final && !open.second)
        return false;
      auto [requester, response] = open.first;
      auto& entry = exports_.at(requester);
      entry.requests.erase(response);
      unanswered.emplace_back(entry.actor, response);
      return true;
    });
  }
  for (const auto& [requester, response] : unanswered)
    requester->enqueue(compat::make_element(nullptr, caf::message_id{response},
                                            caf::make_message(to_caf(failure))),
                       nullptr);
}

void actor_router::end_proxy(const caf::strong_actor_ptr& proxy, const error& failure,
                             const caf::error& exit_reason) {
  auto& ended = *remote_actor_proxy::of(proxy);
  // Monitors first, since the reason that they get says more than a request's error.
  ended.kill_proxy(nullptr, exit_reason);
  fail_requests(ended, failure, true);
  for (auto local : ended.linked)
    if (auto actor = exported(local))
      actor->enqueue(
          compat::make_element(proxy, caf::make_message_id(),
                               caf::make_message(caf::exit_msg{proxy->address(), exit_reason})),
          nullptr);
}

/// CAF calls this with both actors locked, so the work is left to the loop.
void actor_router::announce_linkage(caf::strong_actor_ptr proxy, const caf::weak_actor_ptr& local,
                                    bool is_linked) {
  table_->loop()->post(
      [self = shared_from_this(), proxy = std::move(proxy), actor = local.lock(), is_linked] {
        auto& remote = *remote_actor_proxy::of(proxy);
        outgoing out{*self, remote.link};
        if (actor && !remote.failure)
          out.send(link_frames::linkage{out.share_sender(actor), remote.remote_id, is_linked});
      });
}

void actor_router::receive(const link_ptr& from, const link_frames::linkage& frame) {
  auto& linked = remote_actor_proxy::of(proxy_for(from, frame.sender))->linked;
  if (frame.is_linked)
    linked.insert(frame.receiver);
  else
    linked.erase(frame.receiver);
}

void actor_router::lose(const link_ptr& link, const error& reason) {
  auto unreachable = caf::make_error(caf::exit_reason::remote_link_unreachable);
  if (auto ended = proxies_.extract(link))
    for (const auto& [id, proxy] : ended.mapped())
      end_proxy(proxy, reason, unreachable);
  std::lock_guard lock{mutex_};
  for (auto& [id, entry] : exports_)
    if (auto found = entry.watchers.find(link); found != entry.watchers.end())
      entry.watchers.erase(found);
}

void actor_router::note_frozen(const link_ptr& link, const error& reason) {
  if (auto found = proxies_.find(link); found != proxies_.end())
    for (const auto& [id, proxy] : found->second)
      fail_requests(*remote_actor_proxy::of(proxy), reason, false);
}

/// Only the loop hands out a proxy that nobody else refers to, so it cannot come into use
/// meanwhile.
void actor_router::release(const link_ptr& link) {
  auto found = proxies_.find(link);
  if (found == proxies_.end())
    return;
  std::erase_if(found->second, [this](const auto& entry) {
    const auto& [id, proxy] = entry;
    if (proxy->strong_refs > 1 || proxy->weak_refs > 1 ||
        remote_actor_proxy::of(proxy)->is_watched())
      return false;
    std::lock_guard lock{mutex_};
    return remote_actor_proxy::of(proxy)->open_requests.empty();
  });
  if (found->second.empty())
    proxies_.erase(found);
}

void actor_router::close(const error& reason) {
  while (!proxies_.empty()) {
    auto link = proxies_.begin()->first;
    lose(link, {reason.code, reason.cause, to_string(link->address())});
  }
}

void actor_router::release_actors() {
  std::unique_lock lock{mutex_};
  auto released = std::exchange(exports_, {});
  aliases_.clear();
  lock.unlock();
  // CAF's registry keeps an actor alive once its handle has been serialised, and the actor system
  // would wait for it for ever. The application's own connections may find it there too, so a
  // forwarder that does not keep it alive takes its place.
  auto& registry = system_.registry();
  for (const auto& [id, entry] : released) {
    if (registry.get(id) != entry.actor)
      continue;
    auto forward = [weak = caf::weak_actor_ptr{entry.actor.get()}](caf::mailbox_element_ptr one) {
      if (auto actor = weak.lock())
        actor->enqueue(std::move(one), nullptr);
    };
    registry.erase(id);
    registry.put(id, make_inline_actor(system_, forward));
  }
}

} // namespace shardwire
