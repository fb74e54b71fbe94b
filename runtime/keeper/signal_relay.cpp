#include "shardwire/runtime/keeper/signal_relay.hpp"

#include <fcntl.h>
#include <sys/prctl.h>

#include <csignal>

#include "shardwire/base/system/linux.hpp"

namespace shardwire {
namespace {

[[noreturn]] void become_signal_probe(pid_t keeper, int report) {
  ::setpgid(0, 0); // As each rank has a group of its own.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::prctl(PR_SET_NAME, "signal-probe");
  // It must not keep the keeper's streams open.
  ::dup2(report, STDIN_FILENO);
  close_descriptors(STDOUT_FILENO, closing::now);
  sigset_t signals;
  ::sigemptyset(&signals);
  for (int number : {SIGTERM, SIGUSR1, SIGUSR2})
    ::sigaddset(&signals, number);
  for (int number = 0; ::getppid() == keeper && ::sigwait(&signals, &number) == 0;)
    if (::write(STDIN_FILENO, &number, sizeof number) < 0 && errno != EAGAIN)
      break;
  ::_exit(0);
}

} // namespace

unique_fd start_signal_probe() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
    return {};
  unique_fd reading{ends[0]};
  unique_fd writing{ends[1]};
  auto keeper = ::getpid();
  if (::fork() == 0)
    become_signal_probe(keeper, writing.get());
  return reading;
}

signal_relay::signal_relay(event_loop& loop, unique_fd probe, std::function<void(int)> send)
    : loop_(loop), send_(std::move(send)) {
  if (probe) {
    probe_ = {loop, std::move(probe)};
    watch_probe();
  }
}

void signal_relay::watch_probe() {
  probe_.when_readable([this] {
    int number = 0;
    auto count = ::read(probe_.get(), &number, sizeof number);
    if (count == 0)
      return probe_.close();
    if (count > 0)
      note(number, signal_source::probe);
    watch_probe();
  });
}

void signal_relay::note(int number, signal_source source) {
  // `scancel --full` reaches the launcher and each step by messages of their own.
  constexpr std::chrono::seconds longest_spread{5};
  auto now = std::chrono::steady_clock::now();
  auto& last = latest_[number];
  if (last.sources.empty() || last.sources.contains(source) || now - last.began > longest_spread)
    last = {now, {}, timer{loop_, delay(), [this, number] { send_(number); }}};
  last.sources.insert(source);
  if (source == signal_source::probe)
    last.sender = {};
}

} // namespace shardwire
