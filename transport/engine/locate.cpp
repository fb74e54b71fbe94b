#include "shardwire/transport/engine/locate.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

struct inquiry : std::enable_shared_from_this<inquiry> {
  inquiry(engine_core& engine, std::vector<peer_id> asked)
      : core(engine), peers(std::move(asked)), unanswered(peers.size()) {
    found.peers.resize(peers.size());
  }

  /// `passed_over` says why the back ends before this one were no good.
  void try_backend(size_t peer, size_t backend, const std::string& passed_over) {
    if (backend == core.backends.size())
      return result.set(unexpected{error{
          errc::unavailable, passed_over + "let both sides choose with SHARDWIRE_TRANSPORT=auto",
          to_string(peers[peer])}});
    core.routes->with_channel(
        peers[peer], backend, [=, self = shared_from_this()](const auto& path) {
          auto name = self->core.backends[backend]->name();
          if (path)
            self->answer(peer, (*path)->where(), passed_over);
          else if (path.error().code != errc::unavailable)
            self->result.set(unexpected{
                error{path.error().code, path.error().cause, to_string(self->peers[peer])}});
          else
            self->try_backend(peer, backend + 1,
                              name == "local" ? passed_over
                                              : fmt::format("{}no {}: {}; ", passed_over, name,
                                                            path.error().cause));
        });
  }

  void answer(size_t peer, locality where, const std::string& passed_over) {
    if (where.kind == reach::network)
      where.reason = core.missing_backends + passed_over + where.reason;
    found.peers[peer] = std::move(where);
    if (--unanswered == 0)
      result.set(std::move(found));
  }

  engine_core& core;
  std::vector<peer_id> peers;
  size_t unanswered;
  group_locality found;
  promise<group_locality> result;
};

} // namespace

future<group_locality> locate_peers(engine_core& core, std::vector<peer_id> peers) {
  if (peers.empty())
    return future<group_locality>::of(group_locality{});
  for (const auto& peer : peers)
    if (peer.incarnation == 0)
      return future<group_locality>::of(
          fail(errc::invalid_argument,
               "the address {} lacks the runtime's id after the port; use the whole address that "
               "the runtime gives, or a handle's owner",
               to_string(peer)));
  auto asking = std::make_shared<inquiry>(core, std::move(peers));
  core.loop->post([asking] {
    for (size_t peer = 0; peer < asking->peers.size(); ++peer)
      asking->try_backend(peer, 0, {});
  });
  return core.with_deadline(asking->result.get_future());
}

} // namespace shardwire
