#include "shardwire/services/sync/reader/subscriber_state.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {

subscriber_state::subscriber_state(service_actor& actor, setup given)
    : self(actor),
      wanted(std::move(given.wanted)),
      options(std::move(given.options)),
      own_relay{actor.transfers().self(), given.id},
      hooked(wanted.buffers_named([&, changed = glob_set{options.hook_changes}](const auto& name) {
        return options.hook && changed.matches(name);
      })),
      board(std::move(given.board)),
      homes(std::move(given.homes)),
      live(wanted.buffers),
      landing(actor.transfers(), given.sizes, homes.empty() ? device_context{} : homes.front()),
      sources(actor, wanted.contents, options.ignore, given.sizes.slot_bytes, options.rename),
      relay(actor, lease_server::role::relay, given.id, now(),
            actor.transfers().core().options.max_hold, given.sizes) {
  sources.quantised = std::move(given.quantised);
  if (options.hook)
    hook = std::make_shared<shared_hook>(shared_hook{options.hook, wanted.buffers});
  relay.set_catalog(wanted.contents, is_all_shareable(wanted.buffers));
}

void subscriber_state::hold(content now_live) {
  held = std::move(now_live);
  board->version = held.version;
  rate.note(held.version);
}

void subscriber_state::hold_nothing() {
  hold({});
  staged.reset();
  relay.withdraw_all();
}

future<void> subscriber_state::release_weights() {
  relay.withdraw_all();
  sources.forget_programs();
  return live.release();
}

void subscriber_state::note_taken(const content& taken) {
  has_written = true;
  last_taken = {taken.plan->live_ids, taken.version};
}

bool subscriber_state::is_of_former_trainer(int64_t version, const sync_plan& plan) const {
  return !last_taken.ids.empty() && version <= last_taken.version &&
         std::ranges::none_of(plan.live_ids, [&](uint64_t id) {
           return std::ranges::binary_search(last_taken.ids, id);
         });
}

} // namespace shardwire::sync
