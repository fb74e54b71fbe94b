#include "shardwire/cli/reshard/rank_pool.hpp"

#include <iostream>

#include "shardwire/actors/await.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/runtime/mesh/actor_types.hpp"
#include "shardwire/runtime/mesh/launch.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {

using namespace std::chrono_literals;

expected<std::unique_ptr<rank_pool>> rank_pool::create(settings options, progress_bar& bar) {
  // Every rank is on this host, and nobody else has any business with them.
  options.listen = settings{}.listen;
  options.advertise.clear();
  options.token = make_token();
  options.frozen_after = options.connect_timeout;
  std::unique_ptr<rank_pool> pool{new rank_pool{bar}};
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  pool->wire_ = wire;
  return pool;
}

rank_pool::~rank_pool() {
  if (procs_) // Before their output folder is removed.
    static_cast<void>(procs_->stop({}).get());
}

expected<void> rank_pool::launch(size_t sources, size_t destinations) {
  sources_ = sources;
  auto count = static_cast<int64_t>(sources + destinations);
  launch_options how{.program = {own_program(), "rank"}, .torch_env = false, .bind = "none"};
  // A pipe that stalls must not hold the bar's lock, which the launcher's own thread takes.
  how.on_output = [](const output_line& line) { std::cerr << line.text << '\n'; };
  if (bar_.visible())
    how.on_output = [&bar = bar_](const output_line& line) { bar.print_above(line.text); };
  SHARDWIRE_TRY(procs, finish(spawn_procs(*wire_, fmt::format("ranks={}", count), how)));
  procs_ = procs;
  procs.on_change([fault = first_fault_](const rank_state& news) {
    if (news.phase != rank_phase::running)
      fault.set(news);
  });
  SHARDWIRE_TRY(actors, finish(procs.spawn("rank", rank_type)));
  std::vector<future<caf::actor>> searches;
  searches.reserve(count);
  for (int64_t member = 0; member < count; ++member)
    searches.push_back(find_actor(*wire_, *actors.slice("ranks", member)));
  for (const auto& one : searches) {
    auto found = finish(one);
    if (!found)
      return blame(ranks_.size(), found.error());
    ranks_.push_back(*found);
  }
  progress_.resize(count);
  return {};
}

expected<std::vector<std::string>> rank_pool::run(rank_step step, const std::vector<call>& calls,
                                                  const std::function<void(int64_t)>& progress) {
  SHARDWIRE_CHECK(check_interrupt()); // Short steps never reach the check below.
  auto ask_rank = [this](size_t member, rank_step what, const std::string& argument) {
    return ask<std::string>(ranks_[member], static_cast<uint32_t>(what), argument);
  };
  std::vector<future<std::string>> answers;
  answers.reserve(calls.size());
  promise<size_t> ended; // With the call that has failed first, or else with their number.
  auto missing = std::make_shared<std::atomic<size_t>>(calls.size());
  for (size_t index = 0; index < calls.size(); ++index)
    answers.emplace_back(ask_rank(calls[index].member, step, calls[index].argument))
        .on_done([ended, missing, index, all = calls.size()](const auto& said) {
          if (!said || --*missing == 0)
            ended.set(said ? all : index);
        });
  std::vector<future<std::string>> figures(calls.size(), future<std::string>::of({}));
  while (!ended.get_future().wait_for(50ms)) {
    SHARDWIRE_CHECK(check());
    int64_t bytes = 0;
    for (size_t i = 0; progress && i < calls.size(); ++i) {
      if (figures[i].done()) {
        static_cast<void>(decode(figures[i].get().value_or(""), progress_[calls[i].member]));
        figures[i] = ask_rank(calls[i].member, rank_step::progress, {});
      }
      bytes += progress_[calls[i].member];
    }
    if (progress)
      progress(bytes);
  }
  if (auto failed = *ended.get_future().get(); failed < calls.size())
    return blame(calls[failed].member, answers[failed].get().error());
  std::vector<std::string> results;
  results.reserve(answers.size());
  for (const auto& one : answers)
    results.push_back(*one.get());
  return results;
}

expected<void> rank_pool::check() {
  SHARDWIRE_CHECK(check_interrupt());
  if (!first_fault_.get_future().done())
    return {};
  auto fault = *first_fault_.get_future().get();
  if (fault.phase == rank_phase::frozen)
    return fail(errc::deadline,
                "{} (pid {}) does not answer; check that it is not stopped, or raise "
                "SHARDWIRE_CONNECT_TIMEOUT",
                name_of(fault.rank), fault.pid);
  return fail(errc::peer_lost, "{} (pid {}) {}; if you did not stop it, check free memory",
              name_of(fault.rank), fault.pid, fault.describe());
}

std::string rank_pool::name_of(size_t member) const {
  return member < sources_ ? fmt::format("source rank {}", member)
                           : fmt::format("destination rank {}", member - sources_);
}

/// A rank's error is often only the echo of another's death, which is then the better news.
unexpected rank_pool::blame(size_t member, error failure) {
  if (failure.code == errc::peer_lost || failure.code == errc::stale_handle ||
      failure.code == errc::deadline)
    first_fault_.get_future().wait_for(2s);
  if (auto healthy = check(); !healthy)
    return unexpected{healthy.error()};
  for (const auto& one : procs_->states())
    if (one.address && failure.peer == to_string(*one.address))
      failure.peer = std::cmp_equal(one.rank, member) ? "" : name_of(one.rank);
  return fail(failure.code, "{}: {}", name_of(member), to_string(failure));
}

} // namespace shardwire
