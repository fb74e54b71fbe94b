#include "shardwire/runtime/keeper/keeper_main.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>

#include <fstream>
#include <iostream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/sockets/sockets.hpp"
#include "shardwire/runtime/keeper/keeper.hpp"
#include "shardwire/runtime/member/listen_choice.hpp"
#include "shardwire/runtime/member/placement.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {
namespace {

expected<keeper_orders> read_orders() {
  std::string line;
  if (::isatty(STDIN_FILENO) == 0)
    std::getline(std::cin, line);
  auto orders = parse_json(line).and_then(value_as<keeper_orders>);
  if (!orders) // The parser's own words might show the token.
    return fail(errc::invalid_argument,
                "a keeper must be started by a launcher of the same release of Shardwire; use "
                "`shardwire launch`, and install one release on every host");
  return orders;
}

/// A keeper carries no bulk data, so it needs only the way to its launcher and to the other hosts.
std::string keeper_listen(const keeper_orders& orders, const settings& options) {
  if (!options.advertise.empty() || !options.interfaces.empty())
    return any_address();
  if (orders.index < 0)
    return listen_toward({read_variable("SLURM_LAUNCH_NODE_IPADDR"),
                          first_slurm_node(read_variable("SLURM_STEP_NODELIST"))});
  // The client's address and port, and then those of this host that it reached.
  auto connection = read_variable("SSH_CONNECTION");
  auto words = split(connection, ' ');
  return words.size() == 4 ? listen_toward({std::string{words[2]}}) : any_address();
}

/// The parent ends when the child closes the descriptor that this gives it.
unique_fd fork_away() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0)
    return {};
  if (::fork() > 0) {
    ::close(ends[1]);
    for (char nothing = 0; ::read(ends[0], &nothing, 1) < 0 && errno == EINTR;) {
    }
    ::_exit(0);
  }
  ::close(ends[0]);
  ::setsid();
  return unique_fd{ends[1]};
}

int free_port() {
  unique_fd socket{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  sockaddr_in address{.sin_family = AF_INET};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  return ::bind(socket.get(), generic, size) == 0 &&
                 ::getsockname(socket.get(), generic, &size) == 0
             ? ntohs(address.sin_port)
             : 29500;
}

/// The numbers in one line of a process's status file.
dims status_field(const std::filesystem::path& process, const std::string& label) {
  std::ifstream file{process / "status"};
  dims numbers;
  for (std::string line; numbers.empty() && std::getline(file, line);)
    if (line.starts_with(label + ":"))
      for (auto part : split(line, '\t'))
        if (auto number = parse_integer(part))
          numbers.push_back(*number);
  return numbers;
}

/// A process's pid in the namespace of /proc, and then in each one nested in that, down to its own.
dims pids_of(const std::filesystem::path& process) {
  auto nested = status_field(process, "NSpid");
  return nested.empty() ? status_field(process, "Pid") : nested;
}

/// By their pids in this process's namespace, which need not be the one that /proc shows.
std::vector<pid_t> children() {
  std::vector<pid_t> found;
  auto own = pids_of("/proc/self");
  std::error_code problem;
  for (std::filesystem::directory_iterator entry{"/proc", problem}, end;
       !own.empty() && !problem && entry != end; entry.increment(problem)) {
    if (!parse_integer(entry->path().filename().string()) ||
        status_field(entry->path(), "PPid") != dims{own.front()})
      continue;
    if (auto pids = pids_of(entry->path()); pids.size() >= own.size())
      found.push_back(static_cast<pid_t>(pids[own.size() - 1]));
  }
  return found;
}

/// Whatever left its rank's process group has come to this process as an orphan.
void kill_orphans() {
  for (auto left = children(); !left.empty(); left = children()) {
    std::erase_if(left, [](pid_t pid) { return ::kill(pid, SIGKILL) != 0; });
    if (left.empty())
      return;
    for (auto pid : left)
      reap(pid);
  }
}

/// In place of the SIGTERM that a launcher's death would send, which a scheduler's must differ
/// from.
constexpr int launcher_death = SIGPWR;

/// Tells the keeper of signals, and of the end of standard input.
class senses {
public:
  senses(const std::shared_ptr<rpc_endpoint>& calls, keeper_orders orders, const sigset_t& signals,
         unique_fd probe, unique_fd parent)
      : service(calls, std::move(orders), std::move(probe), [this] { release(); }),
        parent_(std::move(parent)),
        signals_(calls->loop(), unique_fd{::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK)}),
        input_(calls->loop(), unique_fd{::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3)}) {
    input_.when_readable([this] { service.note_end_of_input(); });
    watch_signals();
  }

  keeper service;

private:
  void watch_signals() {
    signals_.when_readable([this] {
      for (signalfd_siginfo one{}; ::read(signals_.get(), &one, sizeof one) > 0;)
        if (one.ssi_signo == SIGCHLD)
          service.reap_children();
        else if (one.ssi_signo == launcher_death)
          service.note_end_of_input();
        else if (one.ssi_signo == SIGHUP || one.ssi_signo == SIGINT)
          service.hurry();
        else if (one.ssi_signo != SIGPIPE)
          service.take_signal(static_cast<int>(one.ssi_signo), signal_source::keeper);
      watch_signals();
    });
  }

  void release() {
    input_.close();
    unique_fd nothing{::open("/dev/null", O_RDWR | O_CLOEXEC)};
    for (int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
      ::dup2(nothing.get(), stream);
    parent_.reset();
  }

  unique_fd parent_;
  watched_fd signals_;
  watched_fd input_;
};

} // namespace

expected<void> run_keeper() {
  SHARDWIRE_TRY(orders, read_orders());
  settings options{.token = orders.token};
  for (const auto& [key, value] : orders.settings)
    SHARDWIRE_CHECK(options.set(key, value));
  if (orders.settings["listen"].empty()) {
    options.listen = keeper_listen(orders, options);
    orders.settings["listen"] = with_fastest_interface(options.listen);
  }
  if (orders.index < 0)
    orders.index = parse_integer(read_variable("SLURM_PROCID")).value_or(-1);
  auto parent = orders.forks ? fork_away() : unique_fd{};
  sigset_t signals;
  ::sigemptyset(&signals);
  for (int number : {SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGTERM, SIGUSR1, SIGUSR2, launcher_death}) {
    ::sigaddset(&signals, number);
    std::signal(number, SIG_DFL); // Ranks would inherit one that is ignored.
  }
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  if (int asked = 0; ::prctl(PR_GET_PDEATHSIG, &asked) == 0 && asked == SIGTERM)
    ::prctl(PR_SET_PDEATHSIG, launcher_death);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  auto probe = read_variable("SLURM_JOB_ID").empty() ? unique_fd{} : start_signal_probe();
  SHARDWIRE_TRY(office, standalone_endpoint::open(options));
  auto& loop = office->calls->loop();
  std::optional<senses> running;
  loop.run_and_wait([&] {
    running.emplace(office->calls, orders, signals, std::move(probe), std::move(parent));
  });
  std::cout << '\n'
            << greeting_mark
            << dump(keeper_greeting{orders.index, office->calls->self(), free_port(),
                                    own_host_name()})
            << std::endl;
  auto outcome = running->service.ended().get();
  loop.run_and_wait(kill_orphans);
  office->calls->close();
  loop.run_and_wait([&] { running.reset(); });
  return outcome;
}

} // namespace shardwire
