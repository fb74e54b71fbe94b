#include "shardwire/cli/reshard/rank_pool.hpp"

#include <condition_variable>
#include <mutex>

#include "shardwire/cli/console.hpp"
#include "shardwire/runtime/hosted_runtime.hpp"
#include "shardwire/runtime/start_process.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire {
namespace {

using namespace std::chrono_literals;

constexpr auto tick = 50ms;
constexpr int ticks_between_pings = 20;

/// What other threads tell the waiting one.
struct news {
  template <class Change>
  void update(Change change) {
    std::lock_guard lock{mutex};
    change();
    ++count;
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  uint64_t count = 0;
  std::optional<process_exit> first_exit;
  std::map<uint32_t, peer_id> greetings;
};

caf::behavior launcher_actor(caf::event_based_actor*, const std::shared_ptr<news>& inbox) {
  return {[inbox](uint32_t index, const peer_id& address) {
    inbox->update([&] { inbox->greetings[index] = address; });
  }};
}

class local_rank_pool final : public rank_pool {
public:
  explicit local_rank_pool(const settings& options) : options_(options), host_(options) {}

  ~local_rank_pool() override {
    processes_.reset();
    stop_actor(greeter_);
  }

  expected<void> status() const { return host_.wire.status(); }

  expected<void> launch(std::vector<member> members) override {
    SHARDWIRE_CHECK(host_.wire.name_actor("launcher", greeter_));
    std::vector<process_spec> specs;
    // The token goes in the environment too, which other users cannot read.
    std::map<std::string, std::string> environment{{"SHARDWIRE_TOKEN", options_.token},
                                                   {"SHARDWIRE_CONFIG", ""}};
    for (const auto& [key, value] : options_.describe())
      environment["SHARDWIRE_" + to_upper(key)] = value;
    for (auto& one : members) {
      specs.push_back(
          {{own_program(), "rank", one.role, std::to_string(one.rank), "--index",
            std::to_string(specs.size()), "--launcher", to_string(host_.wire.address())},
           environment,
           -1,
           STDERR_FILENO});
      ranks_.push_back({std::move(one)});
    }
    SHARDWIRE_TRY(group, process_group::launch(specs, [inbox = news_](const process_exit& ended) {
                    inbox->update([&] { inbox->first_exit = inbox->first_exit.value_or(ended); });
                  }));
    processes_ = std::move(group);
    return wait([this] { return adopt_new_ranks(); }, {});
  }

  expected<std::vector<std::string>> run(rank_step step, const std::vector<call>& calls,
                                         const std::function<void(int64_t)>& progress) override {
    std::vector<future<std::string>> answers;
    answers.reserve(calls.size());
    for (const auto& one : calls)
      answers.push_back(announce(ask_rank(one.member, step, one.argument)));
    std::vector<std::string> results(calls.size());
    std::vector<bool> taken(calls.size());
    auto all_answered = [&]() -> expected<bool> {
      for (size_t i = 0; i < calls.size(); ++i) {
        if (taken[i] || !answers[i].done())
          continue;
        auto answer = answers[i].get();
        if (!answer)
          return blame(calls[i].member, answer.error());
        results[i] = std::move(*answer);
        taken[i] = true;
      }
      return std::find(taken.begin(), taken.end(), false) == taken.end();
    };
    auto report = [&] {
      int64_t bytes = 0;
      for (const auto& one : calls)
        bytes += ranks_[one.member].progress;
      progress(bytes);
    };
    SHARDWIRE_CHECK(wait(all_answered, progress ? report : std::function<void()>{}));
    return results;
  }

  expected<void> check() override {
    SHARDWIRE_CHECK(check_interrupt());
    std::lock_guard lock{news_->mutex};
    if (const auto& ended = news_->first_exit)
      return fail(errc::peer_lost, "{} (pid {}) {}; if you did not stop it, check free memory",
                  name_of(ended->index), ended->pid, ended->describe());
    return {};
  }

private:
  struct rank_state {
    member who;
    peer_id address;
    std::optional<future<caf::actor>> search;
    caf::actor actor;
    std::optional<future<std::string>> ping;
    int silent_ticks = 0;
    int64_t progress = 0;
  };

  std::string name_of(size_t index) const {
    return fmt::format("{} rank {}", ranks_[index].who.role, ranks_[index].who.rank);
  }

  future<std::string> ask_rank(size_t index, rank_step step, const std::string& argument) {
    return ask<std::string>(ranks_[index].actor, static_cast<uint32_t>(step), argument);
  }

  template <class T>
  future<T> announce(future<T> pending) {
    pending.on_done([inbox = news_](const auto&) { inbox->update([] {}); });
    return pending;
  }

  expected<bool> adopt_new_ranks() {
    std::unique_lock lock{news_->mutex};
    auto greetings = std::exchange(news_->greetings, {});
    lock.unlock();
    for (const auto& [index, address] : greetings) {
      ranks_.at(index).address = address;
      ranks_[index].search = announce(host_.wire.find_actor(address, "rank"));
      for (auto& one : ranks_) // Ranks start one after another on a busy machine.
        one.silent_ticks = 0;
    }
    for (size_t i = 0; i < ranks_.size(); ++i)
      if (auto& one = ranks_[i]; one.search && one.search->done()) {
        auto found = std::exchange(one.search, {})->get();
        if (!found)
          return blame(i, found.error());
        one.actor = *found;
      }
    return std::all_of(ranks_.begin(), ranks_.end(),
                       [](const auto& one) { return one.actor != nullptr; });
  }

  /// Silence is counted in ticks, so that the launcher's own time under Ctrl-Z is not held against
  /// the ranks.
  expected<void> ping_ranks(bool send) {
    for (size_t i = 0; i < ranks_.size(); ++i) {
      auto& one = ranks_[i];
      if (one.ping && one.ping->done()) {
        static_cast<void>(decode(std::exchange(one.ping, {})->get().value_or(""), one.progress));
        one.silent_ticks = 0;
      }
      if ((one.ping || !one.actor) && ++one.silent_ticks * tick > options_.connect_timeout)
        return fail(
            errc::deadline,
            "{} (pid {}) has not answered for {:g} s; check that it is not stopped, or raise "
            "SHARDWIRE_CONNECT_TIMEOUT",
            name_of(i), processes_->pid(i),
            std::chrono::duration<double>{options_.connect_timeout}.count());
      if (send && one.actor && !one.ping)
        one.ping = ask_rank(i, rank_step::progress, {});
    }
    return {};
  }

  expected<void> wait(const std::function<expected<bool>()>& finished,
                      const std::function<void()>& report) {
    auto next_tick = std::chrono::steady_clock::now() + tick;
    for (uint64_t seen = 0, ticks = 0;;) {
      SHARDWIRE_CHECK(check());
      SHARDWIRE_TRY(done, finished());
      if (done)
        return {};
      std::unique_lock lock{news_->mutex};
      bool has_news =
          news_->changed.wait_until(lock, next_tick, [&] { return news_->count != seen; });
      seen = news_->count;
      lock.unlock();
      if (has_news)
        continue;
      next_tick = std::chrono::steady_clock::now() + tick;
      SHARDWIRE_CHECK(ping_ranks(report || ++ticks % ticks_between_pings == 0));
      if (report)
        report();
    }
  }

  /// A rank's error is often only the echo of another's death, which is then the better news.
  unexpected blame(size_t index, error failure) {
    if (failure.code == errc::peer_lost || failure.code == errc::stale_handle) {
      std::unique_lock lock{news_->mutex};
      news_->changed.wait_for(lock, 2s, [&] { return news_->first_exit.has_value(); });
    }
    if (auto healthy = check(); !healthy)
      return unexpected{healthy.error()};
    for (size_t i = 0; i < ranks_.size(); ++i)
      if (failure.peer == to_string(ranks_[i].address))
        failure.peer = i == index ? "" : name_of(i);
    return fail(failure.code, "{}: {}", name_of(index), to_string(failure));
  }

  settings options_;
  std::shared_ptr<news> news_ = std::make_shared<news>();
  hosted_runtime host_;
  caf::actor greeter_ = host_.system.spawn(launcher_actor, news_);
  std::vector<rank_state> ranks_;
  std::unique_ptr<process_group> processes_;
};

} // namespace

expected<std::unique_ptr<rank_pool>> rank_pool::create(settings options) {
  // Every rank is on this host, and nobody else has any business with them.
  options.listen = settings{}.listen;
  options.advertise.clear();
  options.token = make_token();
  auto pool = std::make_unique<local_rank_pool>(options);
  SHARDWIRE_CHECK(pool->status());
  return pool;
}

} // namespace shardwire
