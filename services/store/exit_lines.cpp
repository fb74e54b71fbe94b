#include "shardwire/services/store/exit_lines.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <cstdlib>
#include <set>

#include <fmt/core.h>

#include "shardwire/base/system/forks.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::storage {
namespace {

struct exit_line {
  /// A home sends nothing, so anything to read means that it has hung up.
  bool is_usable(uint64_t broken) const {
    if (!id.done())
      return true;
    pollfd news{socket->get(), POLLIN, 0};
    auto opened = id.get();
    return opened && *opened != broken && ::poll(&news, 1, 0) <= 0;
  }

  future<uint64_t> id;
  std::shared_ptr<unique_fd> socket; ///< Set before `id`.
};

struct exit_line_table {
  std::mutex mutex;
  std::map<uint64_t, exit_line> by_volume;
  bool counts_as_failure = false;
};

std::string exit_purpose(uint64_t volume) {
  return fmt::format("{:016x}", volume);
}

exit_line dial_exit_line(engine_core& core, const volume_handle& home) {
  promise<uint64_t> opened;
  auto socket = std::make_shared<unique_fd>();
  core.loop->post([&core, home, opened, socket] {
    core.door.dial(home.owner, exit_purpose(home.id), [opened, socket](expected<connection> made) {
      if (!made)
        return opened.set(unexpected{made.error()});
      *socket = std::move(made->socket);
      opened.set(made->id);
    });
  });
  return {opened.get_future(), socket};
}

} // namespace

future<uint64_t> open_exit_line(engine& transfers, const volume_handle& home, uint64_t broken) {
  [[maybe_unused]] static const int hooked =
      ::on_exit([](int status, void*) { announce_exit(status); }, nullptr);
  auto& table = of_this_process<exit_line_table>();
  std::lock_guard lock{table.mutex};
  auto found = table.by_volume.find(home.id);
  if (found == table.by_volume.end() || !found->second.is_usable(broken)) {
    std::erase_if(table.by_volume, [&](const auto& one) { return !one.second.is_usable(broken); });
    found = table.by_volume.insert_or_assign(home.id, dial_exit_line(transfers.core(), home)).first;
  }
  return observe(found->second.id);
}

void announce_exit(int status) {
  auto& table = of_this_process<exit_line_table>();
  std::lock_guard lock{table.mutex};
  if (status != 0 || table.counts_as_failure)
    return;
  for (const auto& [volume, line] : table.by_volume)
    if (line.id.done())
      ::send(line.socket->get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void count_exit_as_failure() {
  auto& table = of_this_process<exit_line_table>();
  std::lock_guard lock{table.mutex};
  table.counts_as_failure = true;
}

struct exit_watch::state {
  /// On the loop.
  void await_end(uint64_t line) {
    sockets.at(line).when_readable([this, line] {
      char mark = 0;
      auto count = ::recv(sockets.at(line).get(), &mark, 1, 0);
      if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return await_end(line);
      sockets.erase(line);
      std::unique_lock lock{mutex};
      open.erase(line);
      endings.push_back({line, count == 1});
      lock.unlock();
      wake();
    });
  }

  std::function<void()> wake;
  std::map<uint64_t, watched_fd> sockets; ///< Belongs to the loop.
  std::mutex mutex;                       ///< For the members below.
  std::set<uint64_t> open;
  std::vector<ending> endings;
};

exit_watch::exit_watch(engine& transfers, uint64_t volume, task changed)
    : core_(transfers.core()), purpose_(exit_purpose(volume)), state_(std::make_shared<state>()) {
  state_->wake = [home = executor::current()->share(), changed = std::move(changed)] {
    home->post(changed);
  };
  core_.loop->post([&core = core_, purpose = purpose_, shared = state_] {
    core.door.serve(purpose, [&core, shared](connection made) {
      shared->sockets[made.id] = watched_fd{*core.loop, std::move(made.socket)};
      shared->await_end(made.id);
      std::lock_guard lock{shared->mutex};
      shared->open.insert(made.id);
    });
  });
}

exit_watch::~exit_watch() {
  core_.loop->post([&core = core_, purpose = purpose_, shared = std::move(state_)] {
    core.door.serve(purpose, {});
    shared->sockets.clear();
  });
}

bool exit_watch::is_open(uint64_t line) const {
  std::lock_guard lock{state_->mutex};
  return state_->open.contains(line);
}

future<void> exit_watch::catch_up() const {
  promise<void> done;
  core_.loop->post([done] { done.set({}); });
  return done.get_future();
}

std::vector<exit_watch::ending> exit_watch::take_endings() {
  std::lock_guard lock{state_->mutex};
  return std::exchange(state_->endings, {});
}

} // namespace shardwire::storage
