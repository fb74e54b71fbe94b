#include "shardwire/actors/sync/holdings.hpp"

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/text.hpp"
#include "shardwire/transport/engine_core.hpp"

namespace shardwire::sync {

holdings::holdings(mailbox& own, setup given)
    : box(own),
      wanted(std::move(given.wanted)),
      options(std::move(given.options)),
      own_relay{own.transfers().self(), given.id},
      hooked(wanted.buffers_named([&](const std::string& name) {
        return options.hook && matches_any(options.hook_changes, name);
      })),
      board(std::move(given.board)),
      live(wanted.buffers),
      landing(own, given.sizes),
      sources(own, wanted.contents, options.ignore, given.sizes.slot_bytes),
      relay(own, lender::role::relay, given.id, now(), own.transfers().core().options.max_hold,
            given.sizes) {
  relay.set_catalog(wanted.contents, is_all_shareable(wanted.buffers));
}

void holdings::hold(content now_live) {
  held = std::move(now_live);
  board->version = held.version;
}

void holdings::hold_nothing() {
  hold({});
  staged.reset();
  relay.withdraw_all();
  relay.expect({});
}

future<void> holdings::finish_version(int64_t version) {
  if (!options.hook)
    return future<void>::of({});
  promise<void> done;
  hook_thread.post([&hook = options.hook, version, done] {
    // Waiting for its own subscriber would never end.
    detail::forbid_waiting_on_this_thread();
    try {
      done.set(hook(version));
    } catch (const std::exception& problem) {
      done.set(fail(errc::actor, "the hook threw for version {}: {}", version, problem.what()));
    } catch (...) {
      done.set(fail(errc::actor, "the hook threw for version {}", version));
    }
  });
  return box.watch(done.get_future());
}

} // namespace shardwire::sync
