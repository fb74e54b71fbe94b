#include "shardwire/services/sync/reader/subscriber_state.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {

subscriber_state::subscriber_state(mailbox& own, setup given)
    : box(own),
      wanted(std::move(given.wanted)),
      options(std::move(given.options)),
      own_relay{own.transfers().self(), given.id},
      hooked(wanted.buffers_named([&, changed = glob_set{options.hook_changes}](const auto& name) {
        return options.hook && changed.matches(name);
      })),
      board(std::move(given.board)),
      homes(std::move(given.homes)),
      live(wanted.buffers),
      landing(own, given.sizes),
      sources(own, wanted.contents, options.ignore, given.sizes.slot_bytes, options.rename),
      relay(own, lease_server::role::relay, given.id, now(), own.transfers().core().options.max_hold,
            given.sizes) {
  relay.set_catalog(wanted.contents, is_all_shareable(wanted.buffers));
}

void subscriber_state::hold(content now_live) {
  held = std::move(now_live);
  board->version = held.version;
}

void subscriber_state::hold_nothing() {
  hold({});
  staged.reset();
  relay.withdraw_all();
  relay.expect({});
}

future<void> subscriber_state::release_weights() {
  relay.withdraw_all();
  sources.forget_programs();
  return box.watch(live.release());
}

void subscriber_state::note_taken(const content& taken) {
  last_taken = {taken.plan->live_ids, taken.version};
}

bool subscriber_state::is_of_former_trainer(int64_t version, const sync_plan& plan) const {
  return !last_taken.ids.empty() && version <= last_taken.version &&
         std::ranges::none_of(plan.live_ids, [&](uint64_t id) {
           return std::ranges::binary_search(last_taken.ids, id);
         });
}

} // namespace shardwire::sync
