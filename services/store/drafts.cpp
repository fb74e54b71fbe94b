#include "shardwire/services/store/drafts.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::storage {
namespace {

/// Whether `share` dates from before the other writer was restarted, perhaps with other values.
/// Counts that differ prove nothing alone, since torchrun counts on each node apart.
bool predates_restart(const uploads::upload& share, const uploads::upload& other) {
  return share.asked.run.restarts != other.asked.run.restarts && share.begun < other.run_began;
}

bool is_retry_of(const uploads::upload& again, const uploads::upload& first) {
  return again.asked.client == first.asked.client &&
         again.asked.tensors.names == first.asked.tensors.names &&
         again.asked.tensors.entries == first.asked.tensors.entries;
}

std::string progress_of(const draft& shares) {
  const auto& asked = shares.front().asked;
  return fmt::format("{} of {} writers{} have put version {}", shares.size(), asked.writers,
                     asked.run.name.empty() ? "" : " of " + to_string(run_id{asked.run.name}),
                     asked.version.value_or(0));
}

} // namespace

expected<draft> drafts::add(uploads::upload done) {
  auto key = done.asked.key;
  auto writers = done.asked.writers;
  version_and_run which{done.asked.version.value_or(0), done.asked.run.name};
  auto& open = by_key_[key];
  auto& shares = open[which];
  for (const auto& one : shares)
    if (predates_restart(done, one))
      return fail(errc::version_gone,
                  "another writer has been restarted since this put began; put it again");
  std::erase_if(shares, [&](const uploads::upload& one) {
    return is_retry_of(done, one) || predates_restart(one, done);
  });
  if (!shares.empty() && shares.front().asked.writers != writers)
    return fail(errc::invalid_argument,
                "version {} has {} writers in this put and {} in another; give all the same number",
                which.first, writers, shares.front().asked.writers);
  shares.push_back(std::move(done));
  for (const auto& [other, theirs] : open)
    if (shares.size() == 1 && other.first == which.first && other.second != which.second)
      warn(key, theirs, "another run now puts it too, and the two make no value together");
  if (std::ssize(shares) < writers)
    return draft{};
  auto whole = std::move(open.extract(which).mapped());
  if (open.empty())
    by_key_.erase(key);
  return whole;
}

void drafts::make_room_for(const begin_put& asked) {
  auto open = by_key_.find(asked.key);
  if (open == by_key_.end())
    return;
  std::erase_if(open->second, [&](const auto& entry) {
    const auto& [which, shares] = entry;
    bool is_replaced = which.second != asked.run.name && expiry_of(shares) != moment::max();
    if (is_replaced)
      warn(asked.key, shares, "they have ended, and are dropped for a put of another run");
    return is_replaced;
  });
  if (open->second.empty())
    by_key_.erase(open);
}

void drafts::end_writer(const exit_watch::ending& ending) {
  revise([&](const std::string&, draft& shares) {
    std::erase_if(shares, [&](const uploads::upload& one) {
      return one.exit_line == ending.line && !ending.is_clean;
    });
    for (auto& one : shares)
      if (one.exit_line == ending.line)
        one.writer_ended = now();
  });
}

void drafts::withdraw(uint64_t client) {
  revise([&](const std::string&, draft& shares) {
    std::erase_if(shares, [&](const uploads::upload& one) { return one.asked.client == client; });
  });
}

void drafts::erase_up_to(const std::string& key, int64_t version) {
  auto open = by_key_.find(key);
  if (open == by_key_.end())
    return;
  std::erase_if(open->second, [&](const auto& entry) { return entry.first.first <= version; });
  if (open->second.empty())
    by_key_.erase(open);
}

error drafts::explain_absence(const std::string& key) const {
  auto open = by_key_.find(key);
  if (open == by_key_.end())
    return {errc::not_found, "there is no such key; put it first"};
  auto latest = open->second.rbegin()->first.first;
  std::string progress;
  for (auto one = open->second.lower_bound({latest, ""}); one != open->second.end(); ++one)
    progress += (progress.empty() ? "" : ", and ") + progress_of(one->second);
  return make_failure(errc::not_found,
                      "only {}; wait for the others, which must be of the same run", progress);
}

void drafts::expire() {
  revise([&](const std::string& key, draft& shares) {
    if (expiry_of(shares) > now())
      return;
    warn(key, shares, "they have ended, and are dropped since no other came within the timeout");
    shares.clear();
  });
}

/// Never, while one of its writers lives.
moment drafts::expiry_of(const draft& shares) const {
  auto usual = transfers_.core().options.timeout;
  moment expiry;
  for (const auto& one : shares) {
    if (!one.writer_ended)
      return moment::max();
    auto wait = bounded_wait(std::max(usual, duration{one.asked.timeout}));
    expiry = std::max(expiry, *one.writer_ended + wait);
  }
  return expiry;
}

void drafts::warn(const std::string& key, const draft& shares, std::string_view what) const {
  transfers_.core().log->warn(
      fmt::format("store key '{}': only {}; {}", key, progress_of(shares), what));
}

void drafts::revise(const std::function<void(const std::string&, draft&)>& change) {
  auto next = moment::max();
  for (auto& [key, open] : by_key_) {
    for (auto& [which, shares] : open) {
      change(key, shares);
      if (!shares.empty())
        next = std::min(next, expiry_of(shares));
    }
    std::erase_if(open, [](const auto& entry) { return entry.second.empty(); });
  }
  std::erase_if(by_key_, [](const auto& entry) { return entry.second.empty(); });
  next_expiry_ = next == moment::max()
                     ? timer{}
                     : timer{*executor::current(), next - now(), [this] { expire(); }};
}

} // namespace shardwire::storage
