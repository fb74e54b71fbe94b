#include "shardwire/runtime/calls/liveness.hpp"

namespace shardwire {
namespace {

/// "wait" is never answered, so the endpoint keeps pinging for it.
void watch(const std::shared_ptr<rpc_endpoint>& calls, const peer_id& process, bool is_frozen,
           std::function<bool(liveness)> changed) {
  calls->ask(process, process_service, is_frozen ? "ping" : "wait")
      .on_done([=, changed = std::move(changed)](const expected<json>& result) {
        auto failure = result ? std::nullopt : std::optional{result.error()};
        auto is = [&](errc code) { return failure && failure->code == code; };
        if (is(errc::cancelled))
          return;
        if (is(errc::limit)) // The queue here is full, which says nothing about the process.
          return calls->retry_later([=] { watch(calls, process, is_frozen, changed); });
        // A process that no longer has the service has left its mesh.
        auto found = !failure                                       ? liveness::answering
                     : failure->is_peer_gone || is(errc::not_found) ? liveness::gone
                                                                    : liveness::frozen;
        if (!changed(found) || found == liveness::gone)
          return;
        auto again = [=] { watch(calls, process, found == liveness::frozen, changed); };
        !failure || is(errc::deadline) ? again() : calls->retry_later(again);
      });
}

} // namespace

void watch_liveness(const std::shared_ptr<rpc_endpoint>& calls, const peer_id& process,
                    std::function<bool(liveness)> changed) {
  watch(calls, process, false, std::move(changed));
}

} // namespace shardwire
