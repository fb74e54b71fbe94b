#include "shardwire/services/sync/source/lease_server.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/source/mapped_checkpoint.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {
namespace {

error lease_has_ended() {
  return {errc::version_gone, "the lease has ended; pull again"};
}

int64_t on_wire(moment when) {
  return duration{when.time_since_epoch()}.count();
}

buffer_mask left_out_of(const offer& made, int64_t held) {
  if (made.changed_in.empty() || held == no_version || held >= made.version)
    return made.withheld;
  buffer_mask unchanged(made.changed_in.size());
  for (size_t i = 0; i < unchanged.size(); ++i)
    unchanged[i] = made.changed_in[i] <= held;
  return unchanged;
}

} // namespace

lease_server::lease_server(service_actor& self, role kind, uint64_t id, moment born,
                           duration max_hold, staging_plan sizes, run_id run)
    : self_(self),
      role_(kind),
      about_{id, self.transfers().self(), {.born = on_wire(born)}},
      leases_(max_hold),
      packer_(self.transfers(), sizes),
      tracker_(leases_.term() / 8),
      groups_(self) {
  about_.run = std::move(run);
  about_.lease_term = leases_.term().count();
  about_.slot_bytes = sizes.slot_bytes;
}

void lease_server::set_catalog(const catalog& contents, bool mappable, bool is_in_files) {
  withdraw_all();
  ++about_.catalog_id;
  about_.mappable = mappable;
  about_.is_in_files = is_in_files;
  contents_ = std::make_shared<catalog>(contents);
  quantiser_cache_ = std::make_shared<quantiser_cache>();
  delta_log_ = std::make_shared<delta_log>(self_.transfers());
  about_.names = encode(*contents.names);
  about_.entries = encode_entries(contents);
}

void lease_server::publish(offer made) {
  latest_ = made.version;
  rate_.note(latest_);
  auto& transfers = self_.transfers();
  auto plain = std::make_shared<served_tensors>(transfers, contents_, made.memory,
                                                made.write_counts, latest_);
  quantiser quantised{transfers, quantiser_cache_, *plain, std::move(made.write_counts), latest_};
  auto open =
      std::make_shared<open_offer>(open_offer{std::move(made), plain, std::move(quantised)});
  auto& life = about_.life;
  if (life.first_version == no_version)
    life.first_version = latest_;
  life.published[latest_] = on_wire(open->published);
  if (constexpr size_t most_remembered = 256; life.published.size() > most_remembered)
    life.published.erase(life.published.begin());
  withdraw(latest_); // A relay may get the same number again, from other sources.
  offers_[latest_] = std::move(open);
  answer_waiting();
}

future<void> lease_server::retract() {
  for (auto& [version, one] : offers_)
    one->retracted = one->retracted.value_or(now());
  review();
  while (is_lending())
    SHARDWIRE_CO_CHECK(changed_.wait());
  co_return {};
}

future<void> lease_server::quiet() {
  while (memory_users_ > 0)
    SHARDWIRE_CO_CHECK(changed_.wait());
  co_return {};
}

void lease_server::withdraw(int64_t version) {
  if (!offers_.contains(version))
    return;
  revoke_all(version, make_failure(errc::version_gone,
                                   "version {} was replaced while it was being read; give the "
                                   "publisher more slots, or pull a newer version",
                                   version));
  offers_.erase(version);
  changed_.notify();
}

void lease_server::revoke_all(int64_t version, const error& reason) {
  for (const auto& [ticket, one] : std::map{leases_.all()})
    if (one.version == version)
      revoke(ticket, reason);
}

void lease_server::withdraw_all() {
  while (!offers_.empty())
    withdraw(offers_.begin()->first);
}

std::vector<int64_t> lease_server::offered() const {
  std::vector<int64_t> versions;
  for (const auto& [version, one] : offers_)
    if (!one->retracted)
      versions.push_back(version);
  return versions;
}

publisher_status lease_server::status() const {
  return {latest_ == no_version ? std::nullopt : std::optional{latest_},
          offered(),
          std::ssize(leases_.all()),
          std::ssize(waiting_),
          revoked_,
          packer_.bytes(),
          delta_log_->bytes(),
          quantiser_cache_->quantised_elements};
}

party_figures lease_server::figures() const {
  party_figures own{true, fmt::format("{:016x}", about_.id), latest_, -1, rate_.per_minute()};
  for (auto [client, version] : last_read_)
    own.lag = std::max(own.lag, latest_ - version);
  for (const auto& [ticket, one] : leases_.all())
    own.leases.push_back({self_.address_of(one.client), one.version,
                          std::chrono::duration<double>{now() - one.granted}.count()});
  return own;
}

future<void> lease_server::check_unchanged(open_offer& open,
                                           std::optional<std::vector<uint32_t>> buffers) {
  if (auto& writes = open.made.writes) {
    // A check speaks only for the bytes that were read before it began. Readers that confirm at the
    // same time share one.
    auto checks_before = open.checks_begun;
    SHARDWIRE_CO_TRY(turn, open.checking.take());
    if (open.last_passed <= checks_before) {
      auto number = ++open.checks_begun;
      SHARDWIRE_AWAIT(same, buffers ? writes->check_some(*buffers) : writes->check());
      if (!same && same.error().code == errc::mismatch)
        spoil(open, same.error());
      SHARDWIRE_CO_CHECK(same);
      open.last_passed = buffers ? open.last_passed : number;
    }
  }
  co_return {};
}

void lease_server::check_files(open_offer& open) {
  if (open.made.files && !open.spoiled)
    if (auto same = open.made.files->check(); !same)
      spoil(open, same.error());
}

void lease_server::spoil(open_offer& open, const error& reason) {
  self_.transfers().core().log->warn(to_string(reason));
  open.spoiled = reason;
  if (auto found = offers_.find(open.made.version);
      found != offers_.end() && found->second.get() == &open)
    revoke_all(open.made.version, reason);
}

void lease_server::review() {
  auto next_due = moment::max();
  auto is_due = [&next_due, present = now()](moment when) {
    next_due = when > present ? std::min(next_due, when) : next_due;
    return when <= present;
  };
  for (auto next = offers_.begin(); next != offers_.end();) {
    auto version = next->first;
    auto retracted = (next++)->second->retracted;
    if (!retracted)
      continue;
    // The trainer may end after its last retract, and a group that meets here would then fail.
    bool is_held = groups_.is_filling(version) && !is_due(*retracted + leases_.term());
    for (auto later = leases_.all().begin(); later != leases_.all().end();) {
      auto [ticket, one] = *later++; // Revoking it leaves the others in place.
      if (one.version != version)
        continue;
      if (is_due(leases_.end_of(one, *retracted)))
        revoke(ticket, make_failure(errc::version_gone,
                                    "version {} was retracted before it had been read; raise "
                                    "max_hold, or publish snapshots",
                                    version));
      else
        is_held = true;
    }
    if (!is_held)
      withdraw(version);
  }
  for (auto ticket : packer_.in_the_way())
    if (is_due(leases_.all().at(ticket).renewed + leases_.term()))
      revoke(ticket, {errc::version_gone,
                      "this reader stalled while others waited for the publisher's packing buffer, "
                      "so its lease was ended; raise the publisher's max_hold or staging_budget"});
  next_review_ = next_due == moment::max()
                     ? timer{}
                     : timer{*executor::current(), next_due - now(), [this] { review(); }};
}

template <class T, class Start>
future<T> lease_server::under_lease(uint64_t ticket, Start start) {
  auto open = offer_leased_by(ticket);
  if (!open) // The reader has been told why.
    co_return unexpected{lease_has_ended()};
  ++memory_users_;
  auto state = states_.at(ticket);
  auto work = state->work.add(start(*open, *state));
  review();
  auto outcome = co_await work;
  --memory_users_;
  changed_.notify();
  if (outcome && !std::is_same_v<T, packed>) // What is packed counts only once it is confirmed.
    check_files(*open);
  if (!outcome)
    revoke(ticket, outcome.error());
  else if (!leases_.all().contains(ticket))
    outcome = unexpected{lease_has_ended()};
  review();
  co_return outcome;
}

void lease_server::lose(client_id client) {
  for (const auto& [ticket, one] : std::map{leases_.all()})
    if (one.client == client) {
      has_stray_readers_ = true;
      end(ticket);
    }
  std::erase_if(waiting_, [&](const auto& entry) { return entry.second.client == client; });
  last_read_.erase(client);
  packer_.forget(client);
  tracker_.remove(client);
  groups_.lose(client);
  review();
}

expected<description> lease_server::handle(client_id, describe) {
  about_.life.now = on_wire(now());
  return about_;
}

future<grant> lease_server::handle(client_id client, want asked) {
  if (auto decided = answer(client, asked))
    return future<grant>::of(std::move(*decided));
  self_.notify(client, parked{asked.ticket, latest_});
  auto& entry = waiting_[asked.ticket];
  entry = {client, std::move(asked)};
  return entry.result.get_future();
}

expected<void> lease_server::handle(client_id, renew asked) {
  leases_.renew(asked.ticket, now());
  return {};
}

void lease_server::handle(client_id client, release asked) {
  has_stray_readers_ = has_stray_readers_ || asked.has_cut_reads;
  tracker_.end_fetch(client, asked.ticket);
  waiting_.erase(asked.ticket);
  groups_.leave(asked.ticket);
  end(asked.ticket);
  review();
}

future<void> lease_server::handle(client_id, confirm asked) {
  SHARDWIRE_CO_CHECK(under_lease<void>(asked.ticket, [this](open_offer& open, auto&) {
    return check_unchanged(open, std::nullopt);
  }));
  end(asked.ticket);
  review();
  co_return {};
}

future<void> lease_server::handle(client_id, confirm_part asked) {
  auto ticket = asked.ticket;
  return under_lease<void>(ticket, [this, asked = std::move(asked)](open_offer& open, auto&) {
    auto is_unknown = [&](auto one) { return one >= open.made.memory->views.size(); };
    if (std::ranges::any_of(asked.buffers, is_unknown))
      return failed_future<void>(unreadable_message());
    packer_.end(asked.ticket);
    return check_unchanged(open, asked.buffers);
  });
}

expected<handles> lease_server::handle(client_id, const ask_handles& asked) {
  auto state = states_.find(asked.ticket);
  if (state == states_.end())
    return unexpected{lease_has_ended()};
  const auto& memory = *state->second->tensors->memory;
  handles found;
  for (auto buffer : asked.buffers) {
    if (buffer >= memory.exposed.size() || memory.views[buffer].base == nullptr)
      return unexpected{unreadable_message()};
    found.encoded.push_back(memory.exposed[buffer].handle().to_bytes());
  }
  return found;
}

future<packed> lease_server::handle(client_id client, pack asked) {
  auto ticket = asked.ticket;
  return under_lease<packed>(
      ticket, [this, client, asked = std::move(asked)](auto&, lease_state& own) mutable {
        return packer_.fill(client, own.tensors->memory, std::move(asked));
      });
}

future<digests> lease_server::handle(client_id, ask_digests asked) {
  auto ticket = asked.ticket;
  return under_lease<digests>(ticket, [asked = std::move(asked)](auto&, lease_state& own) mutable {
    return own.tensors->digests.answer(std::move(asked));
  });
}

future<measured> lease_server::handle(client_id, measure asked) {
  auto ticket = asked.ticket;
  return under_lease<measured>(
      ticket,
      [this, asked = std::move(asked)](open_offer& open, auto&) mutable -> future<measured> {
        SHARDWIRE_CO_TRY(found, open.quantised.answer(std::move(asked)));
        // The reader may read nothing else here, and so never confirm.
        SHARDWIRE_CO_CHECK(check_unchanged(open, std::nullopt));
        co_return std::move(found);
      });
}

future<quantised> lease_server::handle(client_id, quantise asked) {
  auto ticket = asked.ticket;
  return under_lease<quantised>(
      ticket,
      [asked = std::move(asked)](open_offer& open, lease_state& own) mutable -> future<quantised> {
        SHARDWIRE_CO_TRY(made, open.quantised.answer(std::move(asked)));
        own.tensors = made.tensors;
        co_return quantised{made.memory_id};
      });
}

future<deltas> lease_server::handle(client_id, ask_deltas asked) {
  if (!about_.has_deltas || (!asked.held.empty() && asked.held.size() != asked.items.size()))
    return failed_future<deltas>(unreadable_message());
  auto ticket = asked.ticket;
  return under_lease<deltas>(ticket,
                             [log = delta_log_, asked = std::move(asked)](
                                 open_offer& open, lease_state& own) -> future<deltas> {
                               auto tensors = own.tensors;
                               SHARDWIRE_CO_CHECK(tensors->digests.check(asked.forms, asked.items));
                               SHARDWIRE_CO_TRY(chains,
                                                log->answer(*tensors, open.made.version, asked));
                               co_return own.deltas.assign(chains);
                             });
}

future<packed> lease_server::handle(client_id client, const pack_deltas& asked) {
  return under_lease<packed>(asked.ticket, [=, this](auto&, lease_state& own) {
    auto work = own.deltas.to_pack(asked);
    return work ? packer_.fill(client, work->first, std::move(work->second))
                : failed_future<packed>(work.error());
  });
}

void lease_server::handle(client_id client, const group_progress& said) {
  groups_.update(client, said);
  review();
}

expected<joined> lease_server::handle(client_id client, const join& asked) {
  return tracker_.add(client, asked);
}

future<stripe_order> lease_server::handle(client_id client, const ask_stripe& asked) {
  return tracker_.ask(client, asked);
}

lease_server::open_offer* lease_server::choose(const want& asked) {
  // While the latest snapshot is being replaced, an older one must not pass for the newest.
  auto found = asked.which == choice::oldest_from ? offers_.lower_bound(asked.version)
               : asked.which == choice::exactly   ? offers_.find(asked.version)
                                                  : offers_.find(latest_);
  if (found == offers_.end())
    return nullptr;
  auto& open = *found->second;
  return open.made.version >= asked.version && !open.retracted && open.made.swarm == asked.swarm
             ? &open
             : nullptr;
}

std::optional<expected<grant>> lease_server::answer(client_id client, const want& asked) {
  auto* open = choose(asked);
  if (open == nullptr) {
    if (role_ == role::publisher && (asked.which != choice::exactly || asked.version > latest_))
      return std::nullopt;
    return fail(errc::version_gone,
                "version {} has passed, and the latest is {}; pull a newer version, or leave the "
                "version out",
                asked.version, latest_);
  }
  check_files(*open);
  if (open->spoiled)
    return unexpected{*open->spoiled};
  const auto& made = open->made;
  last_read_[client] = made.version;
  bool is_leased = asked.leases_held || made.version != asked.held;
  if (is_leased) {
    leases_.add(asked.ticket, client, made.version, now());
    states_[asked.ticket] = std::make_shared<lease_state>(lease_state{.tensors = open->plain});
  }
  auto& life = about_.life;
  life.now = on_wire(now());
  life.first_served = life.first_served.value_or(life.now);
  return grant{made.version,
               offered(),
               about_.catalog_id,
               made.memory->id,
               {life.now,
                life.born,
                life.first_version,
                life.first_served,
                {{made.version, on_wire(open->published)}}},
               left_out_of(made, asked.held),
               is_leased};
}

void lease_server::answer_waiting() {
  std::erase_if(waiting_, [&](const auto& entry) {
    const auto& [client, asked, result] = entry.second;
    auto decided = answer(client, asked);
    if (decided)
      result.set(std::move(*decided));
    return decided.has_value();
  });
}

lease_server::offer_ptr lease_server::offer_leased_by(uint64_t ticket) const {
  auto found = leases_.all().find(ticket);
  return found == leases_.all().end() ? nullptr : offers_.at(found->second.version);
}

void lease_server::end(uint64_t ticket) {
  leases_.remove(ticket);
  packer_.end(ticket);
  if (auto state = states_.extract(ticket))
    state.mapped()->work.cancel(lease_has_ended());
}

void lease_server::revoke(uint64_t ticket, const error& reason) {
  auto found = leases_.all().find(ticket);
  if (found == leases_.all().end())
    return;
  self_.notify(found->second.client, ended{ticket, reason});
  end(ticket);
  ++revoked_;
  has_stray_readers_ = true;
}

} // namespace shardwire::sync
