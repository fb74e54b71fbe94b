#include "shardwire/cli/console.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <iostream>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

std::atomic<int> caught_signal = 0;
std::atomic<bool> ends_soon = false;
std::atomic<unsigned> sigterm_seconds = 0;
std::atomic<unsigned> user_signals = 0; ///< One bit for each number.

/// A later call can only bring the end forward.
void end_within(unsigned grace) {
  auto seconds = std::max(grace + 2, 4U);
  if (auto left = ::alarm(seconds); left != 0 && left < seconds)
    ::alarm(left);
}

void note_interrupt(int number) {
  if (caught_signal.exchange(number) != number && ends_soon)
    end_within(number == SIGTERM ? sigterm_seconds.load() : 0);
}

} // namespace

int report_failure(const error& failure, bool as_json) {
  auto line = to_string(failure);
  std::cerr << "shardwire: " + printable(line) + "\n";
  if (as_json)
    std::cout << dump({{"error", line}, {"kind", to_string(failure.code)}}) << std::endl;
  bool bad_input = failure.code == errc::invalid_argument || failure.code == errc::plan ||
                   failure.code == errc::unavailable;
  return bad_input ? exit_bad_input : exit_failure;
}

std::vector<std::string> table_lines(const std::vector<std::vector<std::string>>& rows,
                                     std::string_view alignment) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows)
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], row[i].size());
  std::vector<std::string> lines;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      line += i < alignment.size() && alignment[i] == '<'
                  ? fmt::format("{:<{}}  ", row[i], widths[i])
                  : fmt::format("{:>{}}  ", row[i], widths[i]);
    lines.push_back(printable(line.erase(line.find_last_not_of(' ') + 1)));
  }
  return lines;
}

void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view alignment) {
  for (const auto& line : table_lines(rows, alignment))
    std::cout << line << '\n';
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  print_table(rows, "<");
}

void catch_interrupts() {
  for (int number : {SIGINT, SIGTERM, SIGHUP})
    if (std::signal(number, note_interrupt) == SIG_IGN)
      std::signal(number, SIG_IGN); // As under nohup.
}

expected<void> check_interrupt() {
  if (caught_signal != 0)
    return fail(errc::cancelled, "interrupted; nothing was written");
  return {};
}

int caught_interrupt() {
  return caught_signal;
}

void end_soon_after_interrupt(std::chrono::seconds grace) {
  std::signal(SIGALRM, [](int) { rethrow_interrupt(); });
  sigterm_seconds = static_cast<unsigned>(grace.count());
  ends_soon = true;
  if (caught_signal != 0)
    end_within(sigterm_seconds);
}

void catch_user_signals() {
  for (int number : {SIGUSR1, SIGUSR2})
    std::signal(number, [](int caught) { user_signals |= 1U << caught; });
}

std::vector<int> take_user_signals() {
  std::vector<int> numbers{SIGUSR1, SIGUSR2};
  std::erase_if(numbers,
                [bits = user_signals.exchange(0)](int one) { return (bits >> one & 1) == 0; });
  return numbers;
}

bool resume_after_interrupt() {
  int number = SIGINT;
  return caught_signal.compare_exchange_strong(number, 0) || number == 0;
}

void rethrow_interrupt() {
  if (int number = caught_signal; number != 0) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

} // namespace shardwire
