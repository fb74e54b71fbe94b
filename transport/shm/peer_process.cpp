#include "shardwire/transport/shm/peer_process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <array>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/forks.hpp"
#include "shardwire/base/system/linux.hpp"
#include "shardwire/transport/memory/iovec_list.hpp"
#include "shardwire/transport/net/control_connection.hpp"
#include "shardwire/transport/shm/liveness_page.hpp"

namespace shardwire {
namespace {

ucred credentials_of(int socket) {
  ucred peer{0, static_cast<uid_t>(-1), 0};
  socklen_t size = sizeof peer;
  ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

} // namespace

bool is_same_user(int socket) {
  return credentials_of(socket).uid == ::geteuid();
}

pid_t pid_behind(int socket) {
  return credentials_of(socket).pid;
}

bool has_said_goodbye(const unique_fd& socket) {
  char byte = 0;
  return socket && ::recv(socket.get(), &byte, 1, MSG_DONTWAIT) == 1;
}

peer_process::~peer_process() {
  if (goodbye_)
    ::send(goodbye_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

expected<unique_fd> peer_process::open_goodbye_socket() {
  if (goodbye_)
    return unique_fd{};
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return fail(errc::limit, "cannot open a socket: {}; raise `ulimit -n`", errno_text(errno));
  goodbye_ = closed_in_forks(unique_fd{ends[0]});
  return unique_fd{ends[1]};
}

expected<std::shared_ptr<peer_process>> peer_process::behind(int socket) {
  if (!is_same_user(socket))
    return fail(errc::unavailable, "it belongs to another user");
  auto result = std::make_shared<peer_process>();
  result->socket_ = closed_in_forks(unique_fd{::fcntl(socket, F_DUPFD_CLOEXEC, 0)});
  if (!result->socket_)
    return fail(errc::limit, "cannot connect: {}; raise `ulimit -n`", errno_text(errno));
  result->pid_ = pid_behind(socket);
  result->pidfd_ = exit_signal_of(result->pid_);
  return result;
}

void peer_process::watch_liveness_page(const unique_fd& page) {
  liveness_page_ = segment_mapping::of(page).value_or(nullptr);
}

bool peer_process::shows_life() const {
  auto* sign =
      liveness_page_ ? liveness_page_->locate(0, sizeof(uint32_t), direction::read) : nullptr;
  return (sign != nullptr && liveness_page::is_shown(sign)) || alive();
}

bool peer_process::alive() const {
  // A forked child may keep the socket open, which the pidfd sees through.
  std::array<pollfd, 2> ends{{{socket_.get(), POLLRDHUP, 0}, {pidfd_.get(), POLLIN, 0}}};
  int ready = 0;
  do
    ready = ::poll(ends.data(), ends.size(), 0);
  while (ready < 0 && errno == EINTR);
  return ready == 0;
}

unique_fd peer_process::exit_signal() const {
  return unique_fd{::fcntl(pidfd_.get(), F_DUPFD_CLOEXEC, 0)};
}

expected<void> peer_process::probe(uint64_t address, uint64_t value) const {
  if (pid_ == 0)
    return fail(errc::unavailable, "its ordinary memory is in another pid namespace");
  uint64_t found = 0;
  iovec local{&found, sizeof found};
  iovec remote{reinterpret_cast<void*>(address), sizeof found};
  if (::process_vm_readv(pid_, &local, 1, &remote, 1, 0) < 0)
    return fail(errc::unavailable,
                "process_vm_readv on its ordinary memory fails ({}), as under Yama or seccomp",
                errno_text(errno));
  if (found != value)
    return fail(errc::unavailable, "its pid names another process here");
  return {};
}

expected<void> peer_process::copy(direction way, std::span<stretch> all) const {
  // The kernel looks up the pages of each remote range anew, which takes as long as copying a few
  // kilobytes. So a read takes narrow gaps along. None has a page of its own that could be missing.
  std::array<std::byte, 2048> unwanted; // NOLINT(*-member-init): it is never read.
  bool joins = way == direction::read;
  for (int64_t count = 0;;) {
    // The kernel may have stopped anywhere.
    for (; !all.empty() && count >= all.front().range.size(); all = all.subspan(1))
      count -= all.front().range.size();
    if (all.empty())
      return {};
    all.front().range.begin += count;
    // Pids are reused. A read is checked afterwards, but a write must not start at all.
    if (way == direction::write && !alive())
      return unexpected{connection_lost()};
    iovec_list local;
    iovec_list remote;
    int64_t wanted_bytes = 0;
    int64_t gap_bytes = 0;
    std::byte* remote_end = nullptr;
    auto has_room = [&] { return local.room() >= 2 && remote.room() >= 1; };
    for (auto one = all.begin(); one != all.end() && has_room(); ++one) {
      auto* remote_base = reinterpret_cast<std::byte*>(one->buffer) + one->piece->remote_offset;
      for (run_cursor cursor{one->piece->pattern, one->range}; !cursor.done() && has_room();) {
        auto run = cursor.peek();
        auto gap = remote_end != nullptr ? remote_base + run.source - remote_end : 0;
        if (joins && gap > 0 && gap <= std::min(std::ssize(unwanted), run.length / 2)) {
          local.add(unwanted.data(), gap);
          remote.add(remote_end, gap);
          gap_bytes += gap;
        }
        local.add(one->piece->local.data() + run.target, run.length);
        remote.add(remote_base + run.source, run.length);
        remote_end = remote_base + run.source + run.length;
        wanted_bytes += run.length;
        cursor.advance(run.length);
      }
    }
    auto* call = way == direction::read ? ::process_vm_readv : ::process_vm_writev;
    count = call(pid_, local.data(), local.size(), remote.data(), remote.size(), 0);
    if (gap_bytes > 0) { // If it stopped early, a read without the gaps finds out why.
      joins = count == wanted_bytes + gap_bytes;
      count = joins ? wanted_bytes : 0;
      continue;
    }
    if (count <= 0 && errno == ESRCH)
      return unexpected{connection_lost()};
    if (count <= 0)
      return fail_tensor(errc::access, all.front().piece->buffer().name,
                         "cannot copy its memory: {}; check that both sides are still mapped and "
                         "that the destination is writable",
                         errno_text(errno));
  }
}

} // namespace shardwire
