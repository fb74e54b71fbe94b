#include <csignal>
#include <iostream>

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/runtime/launch/launch_plan.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire {
namespace {

bool has_failed(const rank_state& state) {
  return state.phase == rank_phase::failed || state.phase == rank_phase::lost;
}

/// Text for the main thread to print, since a reader that stalls must not block the loop.
class notices {
public:
  void add(const std::string& line) {
    std::lock_guard lock{mutex_};
    text_ += "shardwire: " + printable(line) + "\n";
  }

  void print() {
    std::unique_lock lock{mutex_};
    auto text = std::exchange(text_, {});
    lock.unlock();
    if (!text.empty())
      std::cerr << text;
  }

private:
  std::mutex mutex_;
  std::string text_;
};

void pass_on_signal(const proc_mesh& procs, int number) {
  const auto& mesh = *mesh_access::directory(procs);
  // A keeper that cannot be reached shows in the state of its ranks.
  for (const auto& keeper : mesh.record.keepers)
    static_cast<void>(mesh.calls->ask(keeper, keeper_service, "signal", number));
}

/// Passes SIGTERM on, and waits for the ranks to use their grace. Another signal cuts that short.
void terminate_ranks(const proc_mesh& procs, duration grace) {
  pass_on_signal(procs, SIGTERM);
  auto deadline = std::chrono::steady_clock::now() + grace + std::chrono::seconds{1};
  while (caught_interrupt() == SIGTERM && std::chrono::steady_clock::now() < deadline &&
         !std::ranges::all_of(procs.states(), &rank_state::has_ended))
    std::this_thread::sleep_for(std::chrono::milliseconds{20});
  end_soon_after_interrupt();
}

/// Waits until every rank has ended, or with `stops_on_failure` one has failed.
expected<void> supervise(const proc_mesh& procs, bool stops_on_failure) {
  promise<void> over;
  auto ended = std::make_shared<std::map<int64_t, rank_state>>();
  auto heard = std::make_shared<notices>();
  procs.on_change([=, shape = procs.shape()](const rank_state& news) {
    auto failure = [&](const rank_state& one) {
      return fail(errc::peer_lost, "{}; see its output above", rank_news(shape, one));
    };
    ended->erase(news.rank);
    if (news.has_ended())
      ended->emplace(news.rank, news);
    if (has_failed(news) && stops_on_failure)
      over.set(failure(news));
    else if (has_failed(news) || news.phase == rank_phase::frozen ||
             news.phase == rank_phase::restarting)
      heard->add(rank_news(shape, news));
    if (std::ssize(*ended) < shape.ranks())
      return;
    for (const auto& [rank, one] : *ended)
      if (has_failed(one))
        over.set(failure(one));
    over.set({});
  });
  while (!over.get_future().wait_for(std::chrono::milliseconds{50}) && check_interrupt()) {
    for (int number : take_user_signals())
      pass_on_signal(procs, number);
    heard->print();
  }
  heard->print();
  return finish(over.get_future());
}

/// Then waits for the output's reader, who may take as long as with `less`.
void stop_and_flush(const proc_mesh& procs, duration grace) {
  auto stopped = finish(procs.stop(grace));
  auto states = procs.states();
  if (stopped || std::all_of(states.begin(), states.end(), [](const rank_state& one) {
        return one.has_ended() && one.phase != rank_phase::lost;
      }))
    static_cast<void>(finish(mesh_access::directory(procs)->output_ended.get_future()));
}

} // namespace

launch_options with_default_program(launch_options options) {
  options.wait_for_join = options.program.empty();
  if (options.program.empty())
    options.program = {find_keeper_program(options), "serve"};
  return options;
}

std::string rank_news(const mesh_shape& shape, const rank_state& state) {
  return fmt::format("{}{} {}", rank_name(shape, state.rank),
                     state.host.empty() ? "" : " on " + state.host, state.describe());
}

expected<void> run_launch(launch_arguments arguments, const settings& options, bool as_json) {
  auto chosen = with_default_program(std::move(arguments.options));
  auto grace = sigterm_grace(chosen);
  end_soon_after_interrupt(std::chrono::ceil<std::chrono::seconds>(grace));
  catch_user_signals();
  if (as_json)
    chosen.on_output = [](output_line line) {
      line.is_error = true;
      print_output(line);
    };
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  SHARDWIRE_TRY(procs, finish(spawn_procs(*wire, arguments.mesh, chosen)));
  if (!chosen.detach) {
    take_user_signals(); // One from before the ranks ran would kill them before they could handle
                         // it.
    auto outcome = supervise(procs, arguments.stops_on_failure);
    // On an interrupt, the runtime's end does it, and waits for nobody to read the output.
    if (check_interrupt())
      stop_and_flush(procs, chosen.grace.value_or(proc_mesh::default_grace));
    if (caught_interrupt() == SIGTERM)
      terminate_ranks(procs, grace);
    SHARDWIRE_CHECK(outcome);
  }
  if (as_json)
    std::cout << dump({{"name", chosen.name}, {"mesh", procs.shape()}, {"ranks", procs.states()}})
              << '\n';
  else if (chosen.detach)
    std::cout << fmt::format("{0} runs with {1} ranks; end it with `shardwire stop {0}`\n",
                             chosen.name, procs.size());
  return {};
}

} // namespace shardwire
