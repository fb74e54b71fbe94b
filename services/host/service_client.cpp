#include "shardwire/services/host/service_client.hpp"

#include "shardwire/actors/remote/links.hpp"

namespace shardwire {

struct service_client::state {
  void connect(const expected<caf::actor>& found) {
    if (!found)
      return lose(found.error());
    server = *found;
    add_monitor(server, own);
    for (auto& one : std::exchange(unsent, {}))
      server->enqueue(std::move(one), nullptr);
  }

  void receive(caf::message_id id, caf::message content) {
    if (content.match_elements<caf::down_msg>())
      return lose(
          content.get_as<caf::down_msg>(0).reason == caf::exit_reason::remote_link_unreachable
              ? error{errc::peer_lost,
                      "its actor or its process has ended; check that the process is running"}
              : error{errc::stale_handle,
                      "it was closed by its owner; get a new handle from that process"});
    if (!id.is_response()) {
      if (auto handler = given.receive) // A copy, since it may destroy the client.
        handler(content);
      return;
    }
    const auto* refusal =
        content.match_elements<caf::error>() ? &content.get_as<caf::error>(0) : nullptr;
    if (refusal != nullptr && *refusal == caf::sec::request_receiver_down)
      return; // The news of its end follows, and says more.
    // CAF's own table of open requests is a list, whose time would grow with their square.
    if (auto answered = open.extract(id.integer_value()))
      answered.mapped()(refusal != nullptr ? expected<caf::message>{unexpected{from_caf(*refusal)}}
                                           : std::move(content));
  }

  void lose(error reason) {
    auto handler = std::exchange(given, {}).lose;
    auto unanswered = close(reason);
    handler(reason);
    failure = reason;
    for (const auto& [id, answered] : unanswered)
      answered(unexpected{reason});
  }

  std::map<uint64_t, callback<caf::message>> close(const error& reason) {
    failure = reason;
    unsent.clear();
    if (server)
      remove_monitor(std::exchange(server, nullptr), own);
    if (own)
      end_inline_actor(std::exchange(own, nullptr), {});
    return std::exchange(open, {});
  }

  handlers given;
  caf::strong_actor_ptr own;
  caf::actor server;
  std::vector<caf::mailbox_element_ptr> unsent;
  std::map<uint64_t, callback<caf::message>> open; ///< By the ids of their responses.
  uint64_t last_request = 0;
  std::optional<error> failure;
};

service_client::service_client(service_actor& owner, const peer_id& peer, const std::string& name,
                               handlers given)
    : state_(std::make_shared<state>(state{std::move(given)})) {
  auto while_open = [home = executor::current()->share(), weak = std::weak_ptr{state_}](auto work) {
    home->post([weak, work = std::move(work)]() mutable {
      if (auto live = weak.lock(); live && !live->failure)
        work(*live);
    });
  };
  auto receive = [while_open](caf::mailbox_element_ptr element) {
    while_open([id = element->mid, content = compat::content_of(*element)](state& self) mutable {
      self.receive(id, std::move(content));
    });
  };
  state_->own = make_inline_actor(owner.system(), receive, true);
  owner.peers().find_actor(peer, name).on_done([while_open](const expected<caf::actor>& found) {
    while_open([found](state& self) { self.connect(found); });
  });
}

service_client::~service_client() {
  error reason{errc::cancelled, "the connection was closed"};
  for (const auto& [id, answered] : state_->close(reason))
    answered(unexpected{reason});
}

void service_client::transmit(caf::message message, callback<caf::message> answered) {
  auto& self = *state_;
  if (self.failure)
    return answered ? answered(unexpected{*self.failure}) : void();
  auto id = caf::make_message_id(answered ? ++self.last_request : 0);
  if (answered)
    self.open[id.response_id().integer_value()] = std::move(answered);
  auto element = compat::make_element(self.own, id, std::move(message));
  if (self.server)
    self.server->enqueue(std::move(element), nullptr);
  else
    self.unsent.push_back(std::move(element));
}

} // namespace shardwire
