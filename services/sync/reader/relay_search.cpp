#include "shardwire/services/sync/reader/relay_search.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {

namespace {

const error silent{errc::deadline, "it has stopped answering"};

future<void> read_from_relay(const relay_search& search, publisher_handle relay, duration patience,
                             buffer_mask& missing) {
  SHARDWIRE_CO_TRY(part, with_deadline(search.own.sources.relay(relay), patience, silent));
  condition changed;
  lease held{part->from(), [&] { changed.notify(); }};
  held.ask_for({0, choice::exactly, search.version, no_version, search.plan.lineage});
  // The answers to renewals show that a relay which is still pulling is not frozen.
  ticker renewals{std::min(held.to().about().lease_term / 8, patience / 4), [&] {
                    if (!held.is_confirmed && now() >= held.last_heard + patience)
                      held.give_up(silent);
                    held.renew_after(search.progress.last_progress());
                  }};
  while (!held.granted && !held.failure)
    SHARDWIRE_CO_CHECK(changed.wait());
  if (held.failure)
    co_return unexpected{*held.failure};
  buffer_mask served(missing.size());
  part->mark_readers_of(held.granted->left_out, true, served);
  for (size_t i = 0; i < served.size(); ++i)
    served[i] = missing[i] && !served[i];
  SHARDWIRE_CO_CHECK(read_leased(search.run, *part, held, search.target, served));
  for (size_t i = 0; i < missing.size(); ++i)
    missing[i] = missing[i] && !served[i];
  co_return {};
}

} // namespace

future<void> read_from_relays(relay_search search, buffer_mask& missing) {
  constexpr int most_tries = 3;
  auto& own = search.own;
  const auto& meeting_point = search.plan.meeting_point;
  // Short enough that the leases at the trainers outlast it.
  auto patience = meeting_point->about().lease_term / 2;
  static_cast<void>(meeting_point->reach()); // It need not be a source that is read.
  join asked{0, search.plan.lineage, search.version,
             search.will_serve ? std::optional{own.own_relay} : std::nullopt};
  for (int tries = 0; tries < most_tries; ++tries) {
    lease introduction{meeting_point};
    auto answer = introduction.ask(asked); // Even with nothing to read, since others may come here.
    if (std::ranges::find(missing, true) == missing.end())
      break;
    SHARDWIRE_AWAIT(met, with_deadline(answer, patience, silent));
    if (!met || !met->relay || met->relay->id == own.own_relay.id)
      break;
    auto bytes_before = search.run.moved.wire_bytes;
    SHARDWIRE_AWAIT(done, read_from_relay(search, *met->relay, patience, missing));
    search.relayed_bytes += search.run.moved.wire_bytes - bytes_before;
    SHARDWIRE_AWAIT(is_wanted, unless_cancelled());
    if (done || !is_wanted)
      break;
    own.self.transfers().core().log->info(
        fmt::format("relay {} failed: {}", to_string(met->relay->owner), done.error().cause));
    if (done.error().code != errc::version_gone)
      own.sources.forget_relay(met->relay->id);
    asked.failed_relay = met->relay->id;
  }
  SHARDWIRE_AWAIT(outcome, unless_cancelled());
  co_return explained(outcome, [] {
    return error{errc::deadline, "the weights are still being relayed; allow more time"};
  });
}

} // namespace shardwire::sync
