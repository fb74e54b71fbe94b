#include "shardwire/services/sync/source/lease_server.hpp"

#include "shardwire/services/sync/source/mapped_checkpoint.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {
namespace {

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

lease_server::lease_server(mailbox& box, role kind, uint64_t id, moment born, duration max_hold,
               staging_plan sizes, run_id run)
    : box_(box),
      role_(kind),
      about_{id, box.transfers().self(), {.born = on_wire(born)}},
      leases_(max_hold),
      packer_(box, sizes),
      groups_(box) {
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
  about_.names = encode(*contents.names);
  about_.entries = encode_entries(contents);
}

void lease_server::publish(offer made) {
  latest_ = made.version;
  digest_server digests{box_, contents_, made.memory, std::move(made.write_counts), latest_};
  auto open = std::make_unique<open_offer>(open_offer{std::move(made), std::move(digests)});
  auto& life = about_.life;
  if (life.first_version == no_version)
    life.first_version = latest_;
  life.published[latest_] = on_wire(open->published);
  if (constexpr size_t most_remembered = 256; life.published.size() > most_remembered)
    life.published.erase(life.published.begin());
  withdraw(latest_); // A relay may get the same number again, from other sources.
  offers_[latest_] = std::move(open);
  upcoming_.reset();
  answer_waiting();
}

void lease_server::retract() {
  for (auto& [version, one] : offers_)
    one->retracted = one->retracted.value_or(now());
  revoke_overdue();
}

void lease_server::withdraw(int64_t version) {
  if (!offers_.contains(version))
    return;
  revoke_all(version, make_failure(errc::version_gone,
                                   "version {} was replaced while it was being read; give the "
                                   "publisher more slots, or choose again",
                                   version));
  close(version);
}

void lease_server::revoke_all(int64_t version, const error& reason) {
  for (const auto& [ticket, one] : std::map{leases_.all()})
    if (one.version == version)
      revoke(ticket, reason);
}

void lease_server::close(int64_t version) {
  if (auto open = std::move(offers_.extract(version).mapped()); !open->is_quiet())
    closing_.push_back(std::move(open));
}

bool lease_server::is_quiet() const {
  return packer_.is_quiet() && closing_.empty() &&
         std::ranges::all_of(offers_, [](const auto& one) { return one.second->is_quiet(); });
}

void lease_server::withdraw_all() {
  while (!offers_.empty())
    withdraw(offers_.begin()->first);
}

void lease_server::expect(std::optional<std::pair<int64_t, std::string>> version_and_lineage) {
  upcoming_ = std::move(version_and_lineage);
  answer_waiting();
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
          packer_.bytes()};
}

void lease_server::advance() {
  for (auto& [version, open] : offers_) {
    answer_digests(*open);
    confirm_checked(*open);
  }
  revoke_overdue();
  closing_.remove_if([this](const auto& open) {
    answer_digests(*open);
    return open->is_quiet();
  });
  for (const auto& [ticket, reason] : packer_.advance())
    revoke(ticket, reason);
  for (auto ticket : packer_.in_the_way())
    if (box_.is_due(leases_.all().at(ticket).renewed + leases_.term())) {
      revoke(
          ticket,
          {errc::version_gone,
           "the lease lapsed while others waited for its ring; raise max_hold or staging_budget"});
      box_.waker()();
    }
}

void lease_server::answer_digests(open_offer& open) {
  auto answers = open.digests.advance();
  if (!answers.empty())
    check_files(open);
  for (const auto& one : answers)
    if (const auto* failed = std::get_if<ended>(&one))
      revoke(failed->ticket, failed->reason);
    else if (auto lease = leases_.all().find(std::get<digests>(one).ticket);
             lease != leases_.all().end())
      send(lease->second.line, std::get<digests>(one));
}

future<void> lease_server::start_check(open_offer& open) {
  auto& writes = open.made.writes;
  if (!writes)
    return future<void>::of({});
  std::vector<uint32_t> buffers;
  for (const auto& one : open.being_checked) {
    if (!one.buffers)
      return writes->check();
    buffers.insert(buffers.end(), one.buffers->begin(), one.buffers->end());
  }
  return writes->check_some(std::move(buffers));
}

void lease_server::confirm_checked(open_offer& open) {
  while (open.checking ? open.checking->done() : !open.to_check.empty()) {
    if (!open.checking) {
      open.being_checked = std::exchange(open.to_check, {});
      open.checking = start_check(open);
      if (!open.checking->done())
        box_.watch(*open.checking);
      continue;
    }
    auto same = std::exchange(open.checking, {})->get();
    if (!same && same.error().code == errc::mismatch)
      spoil(open, same.error());
    check_files(open);
    for (const auto& [ticket, buffers] : open.being_checked) {
      auto lease = leases_.all().find(ticket);
      if (!same) {
        revoke(ticket, same.error());
      } else if (lease != leases_.all().end() && buffers) {
        send(lease->second.line, part_confirmed{ticket});
      } else if (lease != leases_.all().end()) {
        send(lease->second.line, confirmed{ticket});
        end(ticket);
      }
    }
  }
}

void lease_server::check_files(open_offer& open) {
  if (open.made.files && !open.spoiled)
    if (auto same = open.made.files->check(); !same)
      spoil(open, same.error());
}

void lease_server::spoil(open_offer& open, const error& reason) {
  box_.transfers().core().log->warn(to_string(reason));
  open.spoiled = reason;
  open.to_check.clear();
  revoke_all(open.made.version, reason);
}

void lease_server::revoke_overdue() {
  for (auto next = offers_.begin(); next != offers_.end();) {
    auto version = next->first;
    auto retracted = (next++)->second->retracted;
    if (!retracted)
      continue;
    // The trainer may end after its last retract, and a group that meets here would then fail.
    bool is_held = groups_.is_filling(version) && !box_.is_due(*retracted + leases_.term());
    for (const auto& [ticket, one] : std::map{leases_.all()}) {
      if (one.version != version)
        continue;
      if (box_.is_due(leases_.end_of(one, *retracted)))
        revoke(ticket, make_failure(errc::version_gone,
                                    "version {} was retracted before it had been read; raise "
                                    "max_hold, or publish snapshots",
                                    version));
      else
        is_held = true;
    }
    if (!is_held)
      close(version);
  }
}

void lease_server::receive(line_id line, std::string_view bytes) {
  if (auto message = parse_request(bytes))
    return std::visit([&](auto& one) { on(line, one); }, *message);
  box_.hang_up(line);
  lose(line, unreadable_message());
}

void lease_server::lose(line_id line, const error&) {
  for (const auto& [ticket, one] : std::map{leases_.all()})
    if (one.line == line)
      end(ticket);
  std::erase_if(waiting_, [&](const auto& entry) { return entry.second.first == line; });
  packer_.forget(line);
  relays_.leave(line);
  groups_.lose(line);
}

void lease_server::on(line_id line, const describe&) {
  about_.life.now = on_wire(now());
  send(line, about_);
}

void lease_server::on(line_id line, const want& asked) {
  if (answer(line, asked))
    return;
  waiting_[asked.ticket] = {line, asked};
  send(line, parked{asked.ticket, latest_});
}

void lease_server::on(line_id line, const renew& asked) {
  leases_.renew(asked.ticket, now());
  send(line, renewed{asked.ticket});
}

void lease_server::on(line_id, const release& asked) {
  waiting_.erase(asked.ticket);
  groups_.leave(asked.ticket);
  end(asked.ticket);
}

void lease_server::on(line_id, const confirm& asked) {
  if (auto* open = offer_leased_by(asked.ticket)) // Otherwise the reader has been told why not.
    open->to_check.push_back({asked.ticket});
}

void lease_server::on(line_id, confirm_part& asked) {
  auto* open = offer_leased_by(asked.ticket);
  if (open == nullptr)
    return;
  if (std::ranges::any_of(asked.buffers,
                          [&](auto one) { return one >= open->made.memory->views.size(); }))
    return revoke(asked.ticket, unreadable_message());
  packer_.end(asked.ticket);
  open->to_check.push_back({asked.ticket, std::move(asked.buffers)});
}

void lease_server::on(line_id line, const ask_handles& asked) {
  const auto* open = offer_leased_by(asked.ticket);
  if (open == nullptr)
    return;
  const auto& exposed = open->made.memory->exposed;
  handles found{asked.ticket};
  for (auto buffer : asked.buffers) {
    if (buffer >= exposed.size())
      return revoke(asked.ticket, unreadable_message());
    found.encoded.push_back(exposed[buffer].handle().to_bytes());
  }
  send(line, found);
}

void lease_server::on(line_id line, pack& asked) {
  auto ticket = asked.ticket;
  if (const auto* open = offer_leased_by(ticket))
    if (auto added = packer_.add(line, open->made.memory, std::move(asked)); !added)
      revoke(ticket, added.error());
}

void lease_server::on(line_id, ask_digests& asked) {
  auto ticket = asked.ticket;
  if (auto* open = offer_leased_by(ticket))
    if (auto added = open->digests.add(std::move(asked)); !added)
      revoke(ticket, added.error());
}

void lease_server::on(line_id line, const group_progress& said) {
  groups_.update(line, said);
}

void lease_server::on(line_id line, const join& asked) {
  send(line, joined{asked.ticket, relays_.join(line, asked)});
}

lease_server::open_offer* lease_server::choose(const want& asked) {
  // While the latest snapshot is being replaced, an older one must not pass for the newest.
  auto found = asked.which == choice::oldest_from ? offers_.lower_bound(asked.version)
               : asked.which == choice::exactly   ? offers_.find(asked.version)
                                                  : offers_.find(latest_);
  if (found == offers_.end())
    return nullptr;
  auto& open = *found->second;
  return open.made.version >= asked.version && !open.retracted && open.made.lineage == asked.lineage
             ? &open
             : nullptr;
}

bool lease_server::answer(line_id line, const want& asked) {
  auto* open = choose(asked);
  if (open != nullptr)
    check_files(*open);
  if (open != nullptr && open->spoiled) {
    send(line, ended{asked.ticket, *open->spoiled});
    return true;
  }
  if (open != nullptr) {
    const auto* made = &open->made;
    leases_.add(asked.ticket, line, made->version, now());
    auto& life = about_.life;
    life.now = on_wire(now());
    life.first_served = life.first_served.value_or(life.now);
    send(line, grant{asked.ticket,
                     made->version,
                     offered(),
                     about_.catalog_id,
                     made->memory->id,
                     {life.now,
                      life.born,
                      life.first_version,
                      life.first_served,
                      {{made->version, on_wire(open->published)}}},
                     left_out_of(*made, asked.held)});
    return true;
  }
  if (role_ == role::relay ? upcoming_ == std::pair{asked.version, asked.lineage}
                           : asked.which != choice::exactly || asked.version > latest_)
    return false;
  send(line, ended{asked.ticket, make_failure(errc::version_gone,
                                              "version {} has passed, and the latest is {}; choose "
                                              "again",
                                              asked.version, latest_)});
  return true;
}

void lease_server::answer_waiting() {
  std::erase_if(waiting_,
                [&](const auto& entry) { return answer(entry.second.first, entry.second.second); });
}

lease_server::open_offer* lease_server::offer_leased_by(uint64_t ticket) {
  auto found = leases_.all().find(ticket);
  return found == leases_.all().end() ? nullptr : offers_.at(found->second.version).get();
}

void lease_server::end(uint64_t ticket) {
  if (auto* open = offer_leased_by(ticket))
    open->digests.end(ticket);
  leases_.remove(ticket);
  packer_.end(ticket);
}

void lease_server::revoke(uint64_t ticket, const error& reason) {
  auto found = leases_.all().find(ticket);
  if (found == leases_.all().end())
    return;
  send(found->second.line, ended{ticket, reason});
  end(ticket);
  ++revoked_;
}

} // namespace shardwire::sync
