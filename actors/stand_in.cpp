#include "shardwire/actors/stand_in.hpp"

#include "shardwire/actors/inline_actor.hpp"
#include "shardwire/actors/messages.hpp"

namespace shardwire {

std::shared_ptr<stand_in> stand_in::make(caf::actor_system& system,
                                         const caf::strong_actor_ptr& remote, std::string peer) {
  auto result = std::make_shared<stand_in>();
  result->system_ = &system;
  result->peer_ = std::move(peer);
  result->remote_ = remote;
  result->face_ = make_inline_actor(
      system, [result](caf::mailbox_element_ptr element) { result->pass_on(std::move(element)); });
  remote->get()->attach_functor([weak = std::weak_ptr{result}](const caf::error& reason) {
    if (auto live = weak.lock())
      live->end({errc::peer_lost, from_caf(reason).cause}, reason);
  });
  return result;
}

caf::actor stand_in::face() {
  std::lock_guard lock{mutex_};
  return caf::actor_cast<caf::actor>(face_);
}

void stand_in::pass_on(caf::mailbox_element_ptr element) {
  bool is_request = element->mid.is_request() && element->sender;
  auto sender = element->sender;
  bool is_new = false;
  std::unique_lock lock{mutex_};
  auto remote = remote_;
  if (!remote) {
    lock.unlock();
    if (is_request)
      send_response(sender, element->mid, caf::make_message(failure_));
    return;
  }
  if (is_request) {
    auto& entry = requesters_[sender.get()];
    is_new = !entry.relay;
    if (is_new)
      entry = {sender, make_inline_actor(*system_, [self = shared_from_this(), key = sender.get()](
                                                       caf::mailbox_element_ptr answer) {
                 self->pass_back(key, std::move(answer));
               })};
    entry.open_requests.insert(element->mid.response_id().integer_value());
    element->sender = entry.relay;
  }
  lock.unlock();
  remote->enqueue(std::move(element), nullptr);
  if (is_new)
    sender->get()->attach_functor(
        [weak = weak_from_this(), key = sender.get()](const caf::error& reason) {
          if (auto live = weak.lock())
            live->forget(key, reason);
        });
}

void stand_in::pass_back(const caf::actor_control_block* key, caf::mailbox_element_ptr element) {
  std::unique_lock lock{mutex_};
  auto found = requesters_.find(key);
  if (found == requesters_.end())
    return;
  found->second.open_requests.erase(element->mid.integer_value());
  auto original = found->second.original;
  lock.unlock();
  original->enqueue(std::move(element), nullptr);
}

void stand_in::forget(const caf::actor_control_block* key, const caf::error& reason) {
  std::unique_lock lock{mutex_};
  auto entry = requesters_.extract(key);
  lock.unlock();
  if (entry)
    end_inline_actor(entry.mapped().relay, reason);
}

void stand_in::fail(const error& reason) {
  end(reason, caf::make_error(caf::exit_reason::remote_link_unreachable));
}

void stand_in::end(const error& reason, const caf::error& exit_reason) {
  auto self = shared_from_this();
  std::unique_lock lock{mutex_};
  if (!remote_)
    return;
  failure_ = to_caf({reason.code, reason.cause, peer_});
  auto remote = std::exchange(remote_, nullptr);
  auto face = std::exchange(face_, nullptr);
  auto requesters = std::exchange(requesters_, {});
  lock.unlock();
  for (const auto& [key, one] : requesters) {
    for (auto id : one.open_requests)
      one.original->enqueue(
          compat::make_element(nullptr, caf::message_id{id}, caf::make_message(failure_)), nullptr);
    end_inline_actor(one.relay, failure_);
  }
  end_inline_actor(face, exit_reason);
}

} // namespace shardwire
