#include "shardwire/services/store/directory.hpp"

#include <set>

#include <fmt/format.h>

#include "shardwire/base/fail.hpp"

namespace shardwire::storage {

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
    return fail(errc::version_gone,
                "it has version {}, and this is {}; put a later one, or delete the key first",
                version, *asked.version);
  return {};
}

void directory::hear_of_exits() {
  for (const auto& one : exits_.take_endings())
    drafts_.end_writer(one);
}

void directory::handle(const caller& from, begin_put asked) {
  auto run_began = now() - bounded_wait(duration{asked.run_age});
  if (auto fine = check_version(asked, run_began); !fine)
    return lines_.refuse(from, fine.error());
  hear_of_exits();
  drafts_.make_room_for(asked);
  uploads_.begin(from, std::move(asked), run_began);
}

void directory::handle(const caller& from, commit_put asked) {
  if (asked.exit_line == 0 || exits_.is_open(asked.exit_line))
    commit(from, std::move(asked));
  else
    early_commits_.push_back({from, std::move(asked), box_.watch(exits_.catch_up())});
}

void directory::commit(const caller& from, commit_put asked) {
  hear_of_exits();
  if (asked.exit_line != 0 && !exits_.is_open(asked.exit_line))
    return lines_.answer(from, false);
  auto done = uploads_.take(asked.id);
  if (!done)
    return conclude(from, fail(errc::deadline, "the put outlasted its timeout; allow more time"));
  if (auto fine = check_version(done->asked, done->run_began); !fine)
    return conclude(from, fine);
  for (const auto& one : done->blobs)
    one->seal_it();
  done->exit_line = asked.exit_line;
  done->replicas = std::move(asked.replicas);
  expected<draft> whole = draft{};
  if (done->asked.writers > 1)
    whole = drafts_.add(std::move(*done));
  else
    whole->push_back(std::move(*done));
  if (!whole)
    return lines_.refuse(from, whole.error());
  if (whole->empty())
    return conclude(from, {});
  // A lone writer has checked that its shards are complete.
  if (whole->size() == 1 && whole->front().replicas.empty()) {
    publish(std::move(*whole));
    return conclude(from, {});
  }
  if (auto begun = begin_checking(from, std::move(*whole)); !begun)
    conclude(from, begun);
}

expected<void> directory::begin_checking(const caller& from, draft shares) {
  SHARDWIRE_CHECK(check_agreement(shares));
  value_index index;
  for (const auto& one : shares)
    SHARDWIRE_CHECK(index.add(one.asked.tensors));
  SHARDWIRE_CHECK(index.check_complete());
  SHARDWIRE_TRY(check, replica_check::plan(index, shares));
  auto count = check.questions.size();
  if (count == 0) {
    publish(std::move(shares));
    conclude(from, {});
    return {};
  }
  auto id = shares.back().asked.id;
  for (size_t i = 0; i < count; ++i)
    lines_.ask(check.questions[i].where.volume, check.questions[i].asked,
               [this, id, i](auto answer) { hear_digests(id, i, std::move(answer)); });
  candidates_[id] = {from, std::move(shares), std::move(check), count};
  return {};
}

void directory::hear_digests(uint64_t id, size_t question, expected<std::vector<digest>> answer) {
  auto found = candidates_.find(id);
  if (found == candidates_.end())
    return;
  auto& [last_writer, shares, check, unanswered] = found->second;
  if (answer) {
    check.questions[question].answer = std::move(*answer);
    if (--unanswered > 0)
      return;
  }
  auto outcome = answer ? check.verdict()
                        : unexpected{at_volume(check.questions[question].where, answer.error())};
  // Another value may have appeared meanwhile.
  if (outcome)
    outcome = check_version(shares.back().asked, shares.back().run_began);
  if (outcome)
    publish(std::move(shares));
  conclude(last_writer, outcome);
  candidates_.erase(found);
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

void directory::conclude(const caller& from, const expected<void>& outcome) {
  outcome ? lines_.answer(from, true) : lines_.refuse(from, outcome.error());
}

bool directory::remove(const std::string& key) {
  auto old = values_.extract(key);
  if (old && old.mapped().use_count() > 1)
    for (const auto& one : old.mapped()->blobs)
      one->retire_it();
  return !old.empty();
}

void directory::handle(const caller& from, const look_up& asked) {
  auto found = values_.find(asked.key);
  if (found == values_.end())
    return lines_.refuse(from, drafts_.explain_absence(asked.key));
  readers_[asked.id] = {from.line, found->second};
  lines_.answer(from, found->second->described);
}

void directory::handle(const caller&, const let_go& asked) {
  readers_.erase(asked.id);
  uploads_.take(asked.id);
}

void directory::handle(const caller& from, const withdraw& asked) {
  drafts_.withdraw(asked.id);
  lines_.answer(from, nothing{});
}

void directory::handle(const caller& from, const erase_key& asked) {
  drafts_.erase(asked.key);
  lines_.answer(from, remove(asked.key));
}

void directory::handle(const caller& from, const has_key& asked) {
  lines_.answer(from, values_.contains(asked.key));
}

void directory::handle(const caller& from, const list_keys& asked) {
  std::vector<std::string> found;
  for (auto one = values_.lower_bound(asked.key);
       one != values_.end() && one->first.starts_with(asked.key); ++one)
    found.push_back(one->first);
  lines_.answer(from, found);
}

void directory::forget(line_id client) {
  uploads_.forget(client);
  std::erase_if(readers_, [&](const auto& entry) { return entry.second.first == client; });
}

void directory::advance() {
  for (; !early_commits_.empty() && early_commits_.front().caught_up.done();
       early_commits_.pop_front())
    commit(early_commits_.front().from, std::move(early_commits_.front().asked));
  hear_of_exits();
  drafts_.advance();
  uploads_.advance();
}

} // namespace shardwire::storage
