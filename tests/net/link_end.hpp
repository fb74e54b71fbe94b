#pragma once

#include "shardwire/transport/engine/engine_core.hpp"
#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {

/// An engine that answers each request of one topic with the request's size.
struct link_end {
  explicit link_end(const char* transport = "tcp")
      : own(must(engine::start({.token = "links", .transport = transport}))) {
    own->core().loop->run_and_wait([this] {
      links().serve(topic::calls, {[](const link_ptr& from, uint64_t request, std::string& text) {
                      from->reply(topic::calls, request, std::to_string(text.size()));
                      return true;
                    }});
    });
  }

  link_table& links() const { return *own->core().links; }

  /// It must start on the loop.
  future<std::string> request(const link_end& peer, std::string text) const {
    return links()
        .link_to(peer.own->self())
        ->request(topic::calls, std::move(text), peer_link::if_frozen::fail);
  }

  std::string ask(const link_end& peer, const std::string& text) const {
    return must(start_on(*own->core().loop, [&] {
                  return request(peer, text);
                }).get(std::chrono::seconds{20}));
  }

  std::unique_ptr<engine> own;
};

} // namespace shardwire::test
