#include "shardwire/services/store/directory.hpp"

#include <set>

#include <fmt/ranges.h>

#include "shardwire/base/fail.hpp"

namespace shardwire::storage {

directory::directory(service_actor& self, volume_clients& volumes, uint64_t volume)
    : volumes_(volumes),
      uploads_(volumes),
      drafts_(self.transfers()),
      exits_(self.transfers(), volume, [this] { hear_of_exits(); }) {}

expected<void> directory::check_version(const begin_put& asked, moment run_began) const {
  auto found = values_.find(asked.key);
  if (found == values_.end() || !found->second->described.version || !asked.version)
    return {};
  const auto& held = *found->second;
  // A job that resumes from a checkpoint goes back. One that was running before is only late.
  bool is_other_run =
      asked.run.restarts > 0 || (!asked.run.name.empty() && asked.run.name != held.run);
  if (is_other_run && run_began > held.appeared)
    return {};
  // A share that came again after its value had appeared would wait, and join another value.
  auto version = *held.described.version;
  if (*asked.version < version || (*asked.version == version && asked.writers > 1))
    return fail(
        errc::version_gone,
        "it has version {}, and this put has version {}; put a later one, or delete the key first",
        version, *asked.version);
  return {};
}

void directory::hear_of_exits() {
  for (const auto& one : exits_.take_endings())
    drafts_.end_writer(one);
}

future<storage_map> directory::handle(client_id client, begin_put asked) {
  auto run_began = now() - bounded_wait(duration{asked.run_age});
  if (auto fine = check_version(asked, run_began); !fine)
    return failed_future<storage_map>(fine.error());
  hear_of_exits();
  drafts_.make_room_for(asked);
  return uploads_.begin(client, std::move(asked), run_began);
}

future<bool> directory::handle(client_id, commit_put asked) {
  if (asked.exit_line != 0 && !exits_.is_open(asked.exit_line))
    SHARDWIRE_CO_CHECK(exits_.catch_up());
  hear_of_exits();
  if (asked.exit_line != 0 && !exits_.is_open(asked.exit_line))
    co_return false;
  auto done = uploads_.take(asked.id);
  if (!done)
    co_return fail(errc::deadline, "the put outlasted its timeout; allow more time");
  SHARDWIRE_CO_CHECK(check_version(done->asked, done->run_began));
  for (const auto& one : done->blobs)
    one->seal_it();
  done->exit_line = asked.exit_line;
  done->replicas = std::move(asked.replicas);
  expected<draft> whole = draft{};
  if (done->asked.writers > 1)
    whole = drafts_.add(std::move(*done));
  else
    whole->push_back(std::move(*done));
  if (!whole || whole->empty())
    co_return whole.map([](const draft&) { return true; });
  // A lone writer has checked that its shards are complete.
  if (whole->size() > 1 || !whole->front().replicas.empty()) {
    SHARDWIRE_CO_CHECK(check_shares(*whole));
    // Another value may have appeared meanwhile.
    SHARDWIRE_CO_CHECK(check_version(whole->back().asked, whole->back().run_began));
  }
  publish(std::move(*whole));
  co_return true;
}

future<void> directory::check_shares(const draft& shares) {
  SHARDWIRE_CO_CHECK(check_agreement(shares));
  value_index index;
  for (const auto& one : shares)
    SHARDWIRE_CO_CHECK(index.add(one.asked.tensors));
  SHARDWIRE_CO_CHECK(index.check_complete());
  SHARDWIRE_CO_TRY(check, replica_check::plan(index, shares));
  auto ask = [&](size_t number, size_t) -> future<void> {
    auto& question = check.questions[number];
    SHARDWIRE_AWAIT(answer, volumes_.ask(question.where.volume, question.asked));
    if (!answer)
      co_return unexpected{at_volume(question.where, answer.error())};
    question.answer = std::move(answer->values);
    co_return {};
  };
  SHARDWIRE_CO_CHECK(in_parallel(check.questions.size(), check.questions.size(), ask));
  co_return check.verdict();
}

void directory::publish(draft shares) {
  const auto& first = shares.front().asked;
  auto made = std::make_shared<value>(value{{first.id, first.version}, {}, first.run.name, now()});
  std::set<std::string> formats;
  std::string names;
  for (auto& one : shares) {
    auto& tensors = one.asked.tensors;
    if (tensors.names == names)
      tensors.names.clear();
    else
      names = tensors.names;
    if (!one.asked.format.empty())
      formats.insert(one.asked.format);
    made->described.shares.push_back({std::move(tensors), std::move(one.readable)});
    std::move(one.blobs.begin(), one.blobs.end(), std::back_inserter(made->blobs));
  }
  made->described.format = fmt::to_string(fmt::join(formats, "\n"));
  remove(first.key);
  values_[first.key] = std::move(made);
  if (first.version)
    drafts_.erase_up_to(first.key, *first.version);
}

bool directory::remove(const std::string& key) {
  auto old = values_.extract(key);
  if (old && old.mapped().use_count() > 1)
    for (const auto& one : old.mapped()->blobs)
      one->retire_it();
  return !old.empty();
}

expected<record> directory::handle(client_id client, const look_up& asked) {
  auto found = values_.find(asked.key);
  if (found == values_.end())
    return unexpected{drafts_.explain_absence(asked.key)};
  readers_[asked.id] = {client, found->second};
  return found->second->described;
}

void directory::handle(client_id, let_go asked) {
  readers_.erase(asked.id);
  uploads_.take(asked.id);
}

expected<void> directory::handle(client_id, withdraw asked) {
  drafts_.withdraw(asked.id);
  return {};
}

expected<bool> directory::handle(client_id, const erase_key& asked) {
  drafts_.erase(asked.key);
  return remove(asked.key);
}

expected<bool> directory::handle(client_id, const has_key& asked) const {
  return values_.contains(asked.key);
}

expected<key_list> directory::handle(client_id, const list_keys& asked) const {
  key_list found;
  for (auto one = values_.lower_bound(asked.key);
       one != values_.end() && one->first.starts_with(asked.key); ++one)
    found.keys.push_back(one->first);
  return found;
}

void directory::forget(client_id client) {
  uploads_.forget(client);
  std::erase_if(readers_, [&](const auto& entry) { return entry.second.first == client; });
}

} // namespace shardwire::storage
