#include "shardwire/actors/remote/remote_actor_proxy.hpp"

#include <caf/default_attachable.hpp>

#include "shardwire/actors/inline_actor.hpp"

namespace shardwire {

void remote_actor_proxy::receive(caf::mailbox_element_ptr element) {
  if (element->sender && element->content().match_elements<caf::exit_msg>()) {
    auto& local = *element->sender->get();
    if (local.getf(is_terminated_flag) &&
        exclusive_critical_section([&] { return announced_.erase(local.id()) > 0; })) {
      // The peer makes this message itself, when it hears of the actor's end.
      detach(
          caf::default_attachable::observe_token{local.address(), caf::default_attachable::link});
      return;
    }
    // An exit message ends a link between two actors, as it does when both are local.
    compat::unlink(local, address());
  }
  if (auto router = router_.lock())
    router->forward(*this, std::move(element));
  else
    refuse(*element);
}

void remote_actor_proxy::refuse(const caf::mailbox_element& element) const {
  if (element.sender && element.mid.is_request())
    send_response(element.sender, element.mid, caf::make_message(failure));
}

bool remote_actor_proxy::is_watched() {
  return !linked.empty() ||
         exclusive_critical_section([&] { return attachables_head_ != nullptr; });
}

bool remote_actor_proxy::add_backlink(caf::abstract_actor* local) {
  if (!mailbox_free_actor::add_backlink(local))
    return false;
  announced_.insert(local->id());
  if (auto router = router_.lock())
    router->announce_linkage(ctrl(), local->ctrl(), true);
  return true;
}

bool remote_actor_proxy::remove_backlink(caf::abstract_actor* local) {
  if (auto router = router_.lock(); announced_.erase(local->id()) > 0 && router)
    router->announce_linkage(ctrl(), local->ctrl(), false);
  return mailbox_free_actor::remove_backlink(local);
}

void remote_actor_proxy::kill_proxy(compat::execution_context* context, caf::error reason) {
  cleanup(std::move(reason), context);
}

} // namespace shardwire
