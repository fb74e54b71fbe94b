#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/base/error.hpp"
#include "shardwire/runtime/launch/terminal_text.hpp"

namespace shardwire {

inline constexpr int exit_failure = 1;
inline constexpr int exit_bad_input = 2;

/// Prints one line, and with `as_json` an object on standard output too. Returns the exit status.
int report_failure(const error& failure, bool as_json);

/// The first column is aligned left and the others right.
void print_table(const std::vector<std::vector<std::string>>& rows);

/// `alignment` has '<' or '>' for each of the first columns; the rest are aligned right.
std::vector<std::string> table_lines(const std::vector<std::vector<std::string>>& rows,
                                     std::string_view alignment);
void print_table(const std::vector<std::vector<std::string>>& rows, std::string_view alignment);

/// Turns SIGINT, SIGTERM and SIGHUP into `check_interrupt` errors, so that a command cleans up.
void catch_interrupts();
expected<void> check_interrupt();

/// The latest of those that was caught, or 0.
int caught_interrupt();

/// From then on the process dies four seconds after an interrupt, even if it is blocked in a write.
/// After SIGTERM it has at least `grace` and two seconds, until this is called again.
void end_soon_after_interrupt(std::chrono::seconds grace = {});

/// From then on SIGUSR1 and SIGUSR2 do not end the process, but are kept for `take_user_signals`.
void catch_user_signals();
std::vector<int> take_user_signals();

/// Forgets a SIGINT, for a prompt that goes on. False if another signal was caught.
bool resume_after_interrupt();

/// Ends the process by the signal that was caught, if any, as shells expect.
void rethrow_interrupt();

} // namespace shardwire
