#include "shardwire/services/store/client.hpp"

#include <unistd.h>

#include <fstream>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/forks.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::storage {
namespace {

/// Where the kernel does not tell, it is when this was first asked for.
struct process_start {
  process_start() {
    constexpr size_t start_time_field = 20; // Counted from the end of the program's name.
    std::string status;
    std::getline(std::ifstream{"/proc/self/stat"}, status);
    auto fields = split(std::string_view{status}.substr(status.rfind(')') + 1), ' ');
    auto ticks =
        fields.size() > start_time_field ? parse_integer(fields[start_time_field]).value_or(0) : 0;
    timespec uptime{};
    if (ticks <= 0 || ::clock_gettime(CLOCK_BOOTTIME, &uptime) != 0)
      return;
    // Rounded up, so that nothing from before the start passes for later.
    auto start = (ticks + 1) * (duration{std::chrono::seconds{1}} / ::sysconf(_SC_CLK_TCK));
    when -= std::chrono::seconds{uptime.tv_sec} + duration{uptime.tv_nsec} - start;
  }

  moment when = now();
};

} // namespace

const place& store_operation::home() const {
  return runner.places[volume];
}

client::client(service_actor& own, std::vector<place> all)
    : self(own), volumes(own), places(std::move(all)), id(random_id()) {}

duration client::age_in_run(const std::string& chosen_name) {
  auto began = chosen_name.empty() ? of_this_process<process_start>().when
                                   : named_runs_.try_emplace(chosen_name, now()).first->second;
  return now() - began;
}

expected<std::shared_ptr<staging_pool>> client::landing() {
  if (auto shared = landing_.lock())
    return shared;
  SHARDWIRE_TRY(made, make_host_landing(self.transfers().core().options.staging_budget));
  landing_ = made;
  return made;
}

future<void> client::run(prepared_operation one, std::optional<duration> timeout) {
  auto limit = bounded_wait(timeout.value_or(self.transfers().core().options.timeout));
  auto work = places[one.volume].volume.is_lost()
                  ? failed_future<void>(make_failure(
                        errc::peer_lost,
                        "volume {} was lost before the store was opened; respawn its process, and "
                        "open the store again",
                        one.volume))
                  : std::exchange(one.start, {})({*this, one.volume, limit});
  timer deadline{*executor::current(), limit, [&] { work.cancel(detail::timed_out(limit)); }};
  auto outcome = co_await work;
  if (!outcome && outcome.error().tensor.empty())
    outcome.error().tensor = one.key;
  else if (!outcome && outcome.error().tensor != one.key)
    outcome.error().cause += " (key '" + one.key + "')";
  co_return outcome;
}

future<void> client::stop(const error& reason) {
  std::vector<future<void>> withdrawals;
  if (withdraws_at_end)
    for (auto home : homes_with_shares)
      withdrawals.push_back(volumes.ask(places[home].volume, withdraw{id}));
  return with_deadline(when_all(withdrawals), std::chrono::seconds{2}, reason);
}

} // namespace shardwire::storage
