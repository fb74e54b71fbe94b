#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <iostream>
#include <set>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/mesh/top_sync.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire {
namespace {

using clock = std::chrono::steady_clock;

/// Each rank's latest figures. A rank that does not answer holds up no other.
class sampler {
public:
  struct sample {
    process_metrics figures;
    std::map<std::string, double> rates;
    clock::time_point taken;
  };

  explicit sampler(proc_mesh procs) : procs_(std::move(procs)) {}

  std::map<int64_t, sample> look(duration patience) {
    auto all = mesh_access::services(procs_).flatten("rank").value();
    for (int64_t i = 0; i < all.size(); ++i)
      if (auto rank = all.processes()[i]; !open_.contains(rank))
        open_.emplace(rank, all.slice("rank", i)->call_one("metrics").then([](const json& said) {
          return value_as<process_metrics>(said).map([](auto figures) {
            return sample{std::move(figures), {}, clock::now()};
          });
        }));
    auto deadline = clock::now() + patience;
    std::map<int64_t, sample> fresh;
    std::erase_if(open_, [&](const auto& entry) {
      const auto& [rank, answer] = entry;
      if (!answer.wait_for(deadline - clock::now()))
        return false;
      if (auto next = answer.get())
        fresh[rank] = last_[rank] = with_rates(*next, last_[rank]);
      return true;
    });
    return fresh;
  }

private:
  static sample with_rates(sample next, sample& last) {
    auto seconds = std::chrono::duration<double>{next.taken - last.taken}.count();
    for (const auto& [name, bytes] : next.figures.transfers.bytes_by_transport)
      if (auto more = bytes - last.figures.transfers.bytes_by_transport[name];
          more > 0 && last.taken != clock::time_point{})
        next.rates[name] = static_cast<double>(more) / seconds;
    return next;
  }

  proc_mesh procs_;
  std::map<int64_t, future<sample>> open_;
  std::map<int64_t, sample> last_;
};

std::string versions_text(const std::vector<int64_t>& versions) {
  return versions.empty()
             ? "-"
             : fmt::format("{}",
                           fmt::join(std::set<int64_t>{versions.begin(), versions.end()}, ","));
}

std::vector<std::string> render(const proc_mesh& procs,
                                std::map<int64_t, sampler::sample> samples) {
  std::set<std::string> transports;
  for (const auto& [rank, one] : samples)
    for (const auto& [name, bytes] : one.figures.transfers.bytes_by_transport)
      if (bytes > 0)
        transports.insert(name);
  if (transports.empty())
    transports.insert("moved");
  std::vector<std::vector<std::string>> rows{{"rank", "state"}};
  for (const auto& name : transports)
    rows[0].insert(rows[0].end(), {name, "rate"});
  rows[0].insert(rows[0].end(), {"regs", "pinned", "leases", "offers", "holds", "errors"});
  double total_rate = 0;
  for (const auto& state : procs.states()) {
    bool is_silent = !samples.contains(state.rank);
    auto& row = rows.emplace_back(
        std::vector{std::to_string(state.rank), std::string{to_string(state.phase)}});
    if (is_silent) {
      row[1] = state.phase != rank_phase::running ? row[1] : state.address ? "silent" : "unjoined";
      continue;
    }
    auto& [figures, rates, taken] = samples[state.rank];
    for (const auto& name : transports) {
      total_rate += rates[name];
      row.push_back(format_bytes(figures.transfers.bytes_by_transport[name]));
      row.push_back(rates[name] > 0 ? format_bytes(static_cast<int64_t>(rates[name])) + "/s" : "-");
    }
    row.insert(row.end(), {std::to_string(figures.transfers.registrations),
                           format_bytes(figures.transfers.registered_bytes),
                           std::to_string(figures.leases), versions_text(figures.offered_versions),
                           versions_text(figures.held_versions), std::to_string(figures.errors())});
  }
  auto lines = table_lines(rows, "><");
  lines.insert(lines.begin(), fmt::format("{}{}: {} of {} ranks answer, {}/s",
                                          procs.name().empty() ? "" : procs.name() + ", ",
                                          to_string(procs.shape()), samples.size(), procs.size(),
                                          format_bytes(static_cast<int64_t>(total_rate))));
  std::map<int64_t, process_metrics> by_rank;
  for (const auto& [rank, one] : samples)
    by_rank[rank] = one.figures;
  std::ranges::move(render_sync(procs.states(), by_rank), std::back_inserter(lines));
  return lines;
}

/// The terminal's second screen, with keys read one by one.
class screen {
public:
  screen() {
    ::tcgetattr(STDIN_FILENO, &before_);
    auto keys = before_;
    keys.c_lflag &= ~(ICANON | ECHO);
    ::tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    std::cout << "\033[?1049h\033[?25l";
  }

  screen(const screen&) = delete;

  ~screen() {
    std::cout << "\033[?25h\033[?1049l" << std::flush;
    ::tcsetattr(STDIN_FILENO, TCSAFLUSH, &before_);
  }

  /// Shows the lines until `end`. False once the user has had enough.
  bool show(const std::vector<std::string>& lines, clock::time_point end) {
    for (draw(lines); clock::now() < end;) {
      pollfd input{STDIN_FILENO, POLLIN, 0};
      char key = 0;
      if (!check_interrupt() ||
          (::poll(&input, 1, 50) > 0 && (::read(STDIN_FILENO, &key, 1) <= 0 || key == 'q')))
        return false;
      // Arrow keys end in A and B.
      first_ += key == 'j' || key == 'B'   ? 1
                : key == 'k' || key == 'A' ? -1
                : key == ' '               ? page_
                : key == 'b'               ? -page_
                                           : 0;
      if (key != 0)
        draw(lines);
    }
    return true;
  }

private:
  void draw(const std::vector<std::string>& lines) {
    winsize window{};
    ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
    size_t width = window.ws_col > 0 ? window.ws_col : 80;
    page_ = std::max((window.ws_row > 0 ? window.ws_row : 24) - 3, 1);
    auto ranks = std::ssize(lines) - 2;
    first_ = std::clamp<int64_t>(first_, 0, std::max<int64_t>(ranks - page_, 0));
    auto frame = fmt::format("\033[H{}\033[K\n\033[7m{}\033[m\033[K\n",
                             lines[0].substr(0, width - 1), lines[1].substr(0, width - 1));
    for (auto row = first_; row < std::min(ranks, first_ + page_); ++row)
      frame += lines[row + 2].substr(0, width - 1) + "\033[K\n";
    std::cout << frame
              << std::string{ranks > page_ ? "q quits; j, k, space and b scroll" : "q quits"}
                     .substr(0, width - 1)
              << "\033[J" << std::flush;
  }

  termios before_{};
  int64_t first_ = 0;
  int64_t page_ = 1;
};

} // namespace

expected<void> show_top(const proc_mesh& procs, const top_arguments& arguments, bool as_json) {
  sampler ranks{procs};
  auto samples = ranks.look(std::chrono::seconds{2});
  if (as_json || arguments.prometheus) {
    std::map<int64_t, process_metrics> figures;
    auto listed = json::array();
    for (const auto& state : procs.states()) {
      listed.push_back(state);
      listed.back()["metrics"] = samples.contains(state.rank)
                                     ? json(figures[state.rank] = samples[state.rank].figures)
                                     : json{};
    }
    std::cout << (as_json ? dump({{"name", procs.name()}, {"ranks", listed}}) + '\n'
                          : to_prometheus(procs.name(), figures));
    return {};
  }
  auto interval =
      std::chrono::duration_cast<duration>(std::chrono::duration<double>{arguments.interval});
  if (arguments.once || ::isatty(STDOUT_FILENO) == 0 || ::isatty(STDIN_FILENO) == 0) {
    for (auto end = clock::now() + interval; clock::now() < end && check_interrupt();)
      std::this_thread::sleep_for(std::chrono::milliseconds{10});
    for (const auto& line : render(procs, ranks.look(std::chrono::seconds{2})))
      std::cout << line << '\n';
    return {};
  }
  for (screen terminal; terminal.show(render(procs, samples), clock::now() + interval);)
    samples = ranks.look(std::chrono::milliseconds{500});
  return {};
}

expected<void> run_top(const top_arguments& arguments, const settings& options, bool as_json) {
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  SHARDWIRE_TRY(procs, finish(attach(*wire, arguments.name)));
  return show_top(procs, arguments, as_json);
}

} // namespace shardwire
