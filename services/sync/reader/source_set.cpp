#include "shardwire/services/sync/reader/source_set.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/services/sync/reader/time_limit.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire::sync {
namespace {

bool is_absence(const error& failure) {
  return failure.code == errc::peer_lost || failure.code == errc::stale_handle ||
         failure.code == errc::not_found || failure.code == errc::deadline;
}

} // namespace

std::string signature_of(const catalog& wanted) {
  wire_writer writer;
  writer(*wanted.names, wanted.ties);
  for (const auto& entry : wanted.entries) {
    const auto& form = wanted.forms[entry.form];
    writer(entry.name, form.memory.type, form.region.offset, form.region.shape);
  }
  return fingerprint(writer.bytes);
}

catalog_list catalogs_of(const std::vector<std::shared_ptr<source>>& sources) {
  catalog_list all;
  all.reserve(sources.size());
  for (const auto& one : sources)
    all.push_back(one->about().contents);
  return all;
}

source_set::source_set(service_actor& self, const catalog& wanted, std::vector<std::string> ignore,
                       int64_t slot_bytes, const renamer& rename)
    : self_(self),
      wanted_(wanted),
      ignore_(std::move(ignore)),
      slot_bytes_(slot_bytes),
      signature_(signature_of(wanted)) {
  ignore_.emplace_back(spare_glob);
  if (rename) {
    renaming_.emplace(rename, [this] { changed.notify(); });
    ignore_.emplace_back(renaming::dropped_glob);
  }
}

std::shared_ptr<source> source_set::make_source(const publisher_handle& target) {
  return std::make_shared<source>(self_, names_, target,
                                  [this] { changed.notify_about(sources_.size()); });
}

error source_set::replaced() {
  return {errc::stale_handle, "the sources were replaced during the pull; pull again"};
}

void source_set::set_plan(std::shared_ptr<sync_plan> next) {
  plan_ = std::move(next);
  std::exchange(plan_users_, {}).cancel(replaced());
}

void source_set::assign(const std::vector<publisher_handle>& handles) {
  std::map<std::string, std::shared_ptr<source>> known;
  for (const auto& one : sources_)
    known[encode(one->handle())] = one;
  std::vector<std::shared_ptr<source>> next;
  for (const auto& one : handles) {
    auto old = known.extract(encode(one));
    next.push_back(old ? old.mapped() : make_source(one));
  }
  if (known.empty() && next.size() == sources_.size())
    return;
  sources_ = std::move(next);
  set_plan(nullptr);
  absent_.clear();
  retry();
  changed.notify();
}

future<int64_t> source_set::latest_version() {
  auto found = std::ranges::find_if(sources_, &source::is_ready);
  return found != sources_.end()
             ? (*found)->latest_version()
             : failed_future<int64_t>({errc::peer_lost, "no source is connected"});
}

void source_set::retry() {
  bool was_refused = std::exchange(plan_error_, {}).has_value();
  for (const auto& one : sources_) {
    one->retry();
    if (was_refused) // Its weights may be others by now.
      one->mark_outdated();
  }
}

expected<bool> source_set::reach(source& one) {
  auto reached = one.reach();
  if (reached.value_or(false))
    absent_.erase(&one);
  if (reached || one.handle().id != 0 || !is_absence(reached.error()))
    return reached;
  auto& [next_look, reason] = absent_[&one];
  reason = reached.error();
  constexpr std::chrono::milliseconds pause{100};
  if (now() < next_look) {
    next_look_ = {*executor::current(), pause, [this] { changed.notify(); }};
    return false;
  }
  next_look = now() + pause;
  one.retry();
  return one.reach();
}

future<std::shared_ptr<sync_plan>> source_set::current() {
  while (true) {
    SHARDWIRE_CO_TRY(plan, try_plan());
    if (plan)
      co_return plan;
    SHARDWIRE_AWAIT(woken, changed.wait());
    SHARDWIRE_CO_CHECK(explained(woken, [this] { return delay(); }));
  }
}

expected<std::shared_ptr<sync_plan>> source_set::try_plan() {
  if (plan_) {
    bool is_waiting = false;
    bool is_outdated = false;
    for (const auto& part : plan_->shares) {
      auto reached = reach(*part.from());
      is_waiting = is_waiting || reached == false;
      is_outdated = is_outdated || (reached != false && !part.is_current());
    }
    if (!is_outdated)
      return is_waiting ? nullptr : plan_;
    set_plan(nullptr);
  }
  if (plan_error_)
    return unexpected{*plan_error_};
  return replan();
}

expected<std::shared_ptr<sync_plan>> source_set::replan() {
  std::vector<std::shared_ptr<source>> live;
  std::optional<error> loss;
  bool is_waiting = false;
  for (const auto& one : sources_) {
    auto reached = reach(*one);
    if (!reached && (one->about().id == 0 || !is_absence(reached.error())))
      return unexpected{reached.error()};
    if (!reached)
      loss = reached.error();
    else if (*reached)
      live.push_back(one);
    else
      is_waiting = true;
  }
  if (is_waiting)
    return nullptr;
  // What a source published before another was made must be known, even if it is never read.
  moment youngest;
  for (const auto& one : live)
    youngest = std::max(youngest, one->born());
  for (const auto& one : live)
    if (one->described() < youngest) {
      one->mark_outdated();
      is_waiting = true;
    }
  if (is_waiting)
    return replan();
  auto made = live.empty() ? unexpected{*loss} : adopt_plan(live);
  return made ? made : unexpected{*(plan_error_ = loss.value_or(made.error()))};
}

void source_set::do_without_silent_ones() {
  auto live = sources_;
  std::erase_if(live, [](const auto& one) { return one->is_silent(); });
  if (!live.empty() && live.size() < sources_.size() &&
      std::none_of(sources_.begin(), sources_.end(),
                   [](auto& one) { return one->about().id == 0; }) &&
      adopt_plan(live))
    changed.notify();
}

expected<std::shared_ptr<sync_plan>> source_set::adopt_plan(
    const std::vector<std::shared_ptr<source>>& live) {
  SHARDWIRE_TRY(has_names, renaming_ ? renaming_->advance(catalogs_of(sources_)) : true);
  if (!has_names)
    return nullptr;
  auto prepared =
      before_planning ? before_planning(renamed(catalogs_of(sources_))) : expected<void>{};
  auto planned = prepared.and_then([&] { return plan_for(live, renamed(catalogs_of(live))); });
  if (!planned)
    return unexpected{renaming_ ? renaming_->explain(planned.error()) : planned.error()};
  auto made = std::make_shared<sync_plan>(std::move(*planned));
  made->listed = sources_;
  std::erase_if(plans_, [](const auto& one) { return one.expired(); });
  plans_.push_back(made);
  std::vector<uint64_t> ids;
  ids.reserve(sources_.size());
  for (const auto& one : sources_)
    ids.push_back(one->about().id);
  std::sort(ids.begin(), ids.end());
  made->swarm =
      fingerprint(encode(ids, renaming_ ? renaming_->signature() : "", quantised.signature()));
  // Of tied names, `ignore` decides which is read.
  made->layout =
      fingerprint(encode(signature_, wanted_.ties.empty() ? std::vector<std::string>{} : ignore_));
  auto weight = [&](const auto& one) { return fingerprint(encode(made->swarm, one->about().id)); };
  if (std::any_of(made->shares.begin(), made->shares.end(), [](const source_plan& part) {
        return part.from()->about().where.kind == shardwire::reach::network;
      }))
    made->meeting_point = *std::min_element(
        live.begin(), live.end(), [&](auto& a, auto& b) { return weight(a) < weight(b); });
  set_plan(made);
  return made;
}

catalog_list source_set::renamed(catalog_list offers) const {
  for (size_t i = 0; renaming_ && i < offers.size(); ++i)
    offers[i] = renaming_->renamed(*offers[i]);
  return offers;
}

expected<sync_plan> source_set::plan_for(const std::vector<std::shared_ptr<source>>& sources,
                                         catalog_list named) {
  sync_plan made{.live = sources};
  auto& [catalogs, options, reads] = made.planned;
  options = {
      .reader = static_cast<uint32_t>(random_id()), .ignore = ignore_, .compares_replicas = true};
  if (!quantised.all().empty()) {
    SHARDWIRE_TRY(planned, quantise_plan::of(quantised, named));
    named = made.quantising.emplace(std::move(planned)).offers();
  }
  catalogs = std::move(named);
  std::vector<const catalog*> offers;
  for (const auto& one : sources) {
    const auto& about = one->about();
    made.live_ids.push_back(about.id);
    offers.push_back(catalogs[offers.size()].get());
    options.shortest_direct_runs.push_back(
        shortest_direct_run(about.where.transport, about.mappable));
  }
  std::ranges::sort(made.live_ids);
  ++plans_made_;
  SHARDWIRE_TRY(found, plan_reads(offers, wanted_, options));
  reads = std::make_shared<const read_plan>(std::move(found));
  std::vector<bool> is_used(sources.size(), leases_every_source);
  for (const auto& one : reads->comparisons)
    for (const auto& replica : one.replicas)
      is_used[replica.source] = true;
  if (made.quantising)
    SHARDWIRE_CHECK(made.quantising->add_reads(*reads));
  for (size_t i = 0; i < sources.size(); ++i)
    is_used[i] = is_used[i] || !reads->by_source[i].empty() ||
                 (made.quantising && !made.quantising->shares[i].measured_entries.empty());
  if (std::ranges::count(is_used, true) ==
      0) // A rank with only empty shards still follows the versions.
    is_used.front() = true;
  for (size_t i = 0; i < sources.size(); ++i)
    if (is_used[i])
      made.shares.emplace_back(sources[i], wanted_, reads, i, slot_bytes_,
                               made.quantising ? made.quantising->shares[i].offer : nullptr);
  return made;
}

void source_set::forget_programs() {
  for (const auto& one : plans_)
    if (auto held = one.lock())
      for (auto& part : held->shares)
        part.forget_programs();
}

error source_set::delay() const {
  for (const auto& one : sources_)
    if (auto away = absent_.find(one.get()); away != absent_.end())
      return away->second.second;
  for (const auto& one : sources_)
    if (!one->is_ready())
      return one->blame({errc::deadline, "it has not answered; check that it is running"});
  if (renaming_ && renaming_->is_running())
    return {errc::deadline, "rename has not returned; make it faster, or allow more time"};
  return overdue;
}

future<std::shared_ptr<source>> source_set::relay(publisher_handle target) {
  // A tracker prefers relays that a reader knows, but over many versions it could meet them all.
  constexpr size_t most_relays = 32;
  auto found = std::ranges::find(relays_, target.id, [](auto& one) { return one->handle().id; });
  if (found == relays_.end())
    relays_.push_front(make_source(target));
  else
    relays_.splice(relays_.begin(), relays_, found);
  if (relays_.size() > most_relays)
    forget_relay(relays_.back()->handle().id);
  auto server = relays_.front();
  server->retry();
  while (true) {
    SHARDWIRE_CO_TRY(is_ready, server->reach());
    if (is_ready)
      co_return server;
    SHARDWIRE_CO_CHECK(changed.wait());
  }
}

void source_set::forget_relay(uint64_t id) {
  relays_.remove_if([&](const auto& one) {
    const auto& [owner, own_id, name] = one->handle();
    auto is_there = [&, &owner = owner](const auto& other) {
      return other->handle().owner.incarnation == owner.incarnation;
    };
    if (own_id == id && std::ranges::none_of(sources_, is_there))
      self_.transfers().release_channels(owner);
    return own_id == id;
  });
}

} // namespace shardwire::sync
