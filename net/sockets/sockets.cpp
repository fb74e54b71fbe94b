#include "shardwire/net/sockets/sockets.hpp"

#include <deque>
#include <list>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/forks.hpp"
#include "shardwire/net/sockets/interfaces.hpp"

namespace shardwire {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

namespace {

/// Made here and not by Asio, so that no child process ever inherits it.
unique_fd open_socket(int family) {
  return closed_in_forks(
      unique_fd{::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)});
}

void set_option(const unique_fd& socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// Ends a connection in about 30 s if its host has vanished, whether it is idle or sending.
void tune(const unique_fd& socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 15);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 30000);
}

/// A connection within one host has no congestion to control. BBR would pace it all the same, and
/// its timers would take a third of the CPU. Every user may choose Reno.
void stop_pacing_if_local(const unique_fd& socket) {
  if (constexpr std::string_view reno = "reno"; path_within_host(socket.get(), 0) != 0)
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, reno.data(), reno.size());
}

asio::local::stream_protocol::endpoint abstract_address(const std::string& name) {
  return {'\0' + name};
}

/// One end of a TCP connection, by `getsockname` or `getpeername`.
std::optional<tcp::endpoint> end_of(int socket, decltype(::getsockname) ask) {
  tcp::endpoint end;
  if (socklen_t size = end.capacity(); ask(socket, end.data(), &size) != 0)
    return std::nullopt;
  // A listener for both families sees its IPv4 peers as IPv6 ones.
  if (end.address().is_v6() && end.address().to_v6().is_v4_mapped())
    end.address(asio::ip::make_address_v4(asio::ip::v4_mapped, end.address().to_v6()));
  return end;
}

/// Accepts the connections of one listening socket. It lives on the loop.
class socket_listener final : public listener {
public:
  socket_listener(event_loop& loop, unique_fd socket, handler accepted)
      : loop_(loop), socket_(loop, std::move(socket)), accepted_(std::move(accepted)) {
    wait();
  }

private:
  void wait() {
    socket_.when_readable([this] {
      unique_fd socket{::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)};
      if (!socket && errno != EAGAIN && errno != ECONNABORTED) {
        // Most likely out of descriptors, which trying again at once would only spin on.
        pause_ = timer{loop_, std::chrono::milliseconds{50}, [this] { wait(); }};
        return;
      }
      wait();
      if (socket) {
        tune(socket);
        stop_pacing_if_local(socket);
        accepted_(closed_in_forks(std::move(socket)));
      }
    });
  }

  event_loop& loop_;
  watched_fd socket_;
  handler accepted_;
  timer pause_;
};

/// Connects to the first of a peer's endpoints that answers. It lives on the loop.
class tcp_dialler : public std::enable_shared_from_this<tcp_dialler> {
public:
  tcp_dialler(event_loop& loop, callback<dialled_socket> done)
      : loop_(loop), resolver_(loop.context()), done_(std::move(done)) {}

  void start(const std::vector<endpoint>& endpoints, duration timeout) {
    deadline_ =
        timer{loop_, timeout, [self = shared_from_this()] {
                self->finish(fail(
                    errc::peer_lost,
                    "cannot connect: no answer; check that no firewall blocks its port, or start "
                    "it with SHARDWIRE_ADVERTISE set to an address that this host can reach"));
              }};
    for (size_t index = 0; index < endpoints.size(); ++index) {
      const auto& where = endpoints[index];
      error_code not_numeric;
      auto address = asio::ip::make_address(where.host, not_numeric);
      if (not_numeric)
        resolve(where, index);
      else
        untried_.emplace_back(tcp::endpoint{address, where.port}, index);
    }
    loop_.post([self = shared_from_this()] { self->try_next(); });
  }

  void finish(expected<dialled_socket> result) {
    if (!done_)
      return;
    resolver_.cancel();
    attempts_.clear();
    deadline_ = {};
    stagger_ = {};
    std::exchange(done_, {})(std::move(result));
  }

private:
  void resolve(const endpoint& where, size_t index) {
    ++resolving_;
    resolver_.async_resolve(where.host, std::to_string(where.port),
                            [this, self = shared_from_this(), index](
                                error_code problem, const tcp::resolver::results_type& found) {
                              --resolving_;
                              if (problem)
                                doubt_ = cannot_dial(problem.message());
                              for (const auto& one : found)
                                untried_.emplace_back(one.endpoint(), index);
                              try_next();
                            });
  }

  void try_next() {
    while (done_ && !untried_.empty()) {
      auto [address, index] = untried_.front();
      untried_.pop_front();
      auto socket = open_socket(address.protocol().family());
      if (socket &&
          (::connect(socket.get(), address.data(), address.size()) == 0 || errno == EINPROGRESS))
        return await_connection(std::move(socket), index);
      note_failure(errno);
    }
    if (!attempts_.empty() || resolving_ > 0)
      return;
    if (doubt_ || !was_refused_)
      return finish(unexpected{doubt_.value_or(cannot_dial("it has no address"))});
    finish(unexpected{proof_of_end(errc::peer_lost, cannot_connect(ECONNREFUSED).cause)});
  }

  static error cannot_dial(const std::string& why) {
    return make_failure(errc::peer_lost,
                        "cannot open a connection to it: {}; check that its host's name resolves, "
                        "and that `ulimit -n` is high enough here",
                        why);
  }

  static error cannot_connect(int number) {
    return make_failure(errc::peer_lost, "cannot connect: {}; check that it is running",
                        errno_text(number));
  }

  void note_failure(int number) {
    if (number == ECONNREFUSED)
      was_refused_ = true;
    else if (number == ENETUNREACH || number == EHOSTUNREACH || number == ETIMEDOUT ||
             number == ECONNRESET)
      doubt_ = cannot_connect(number);
    else
      doubt_ = cannot_dial(errno_text(number));
  }

  void await_connection(unique_fd socket, size_t index) {
    tune(socket);
    auto attempt = attempts_.emplace(attempts_.end(), loop_, std::move(socket));
    attempt->when_writable([this, self = shared_from_this(), attempt, index] {
      auto connected = attempt->release();
      attempts_.erase(attempt);
      int problem = EBADF;
      socklen_t size = sizeof problem;
      ::getsockopt(connected.get(), SOL_SOCKET, SO_ERROR, &problem, &size);
      if (problem == 0) {
        stop_pacing_if_local(connected);
        return finish(dialled_socket{std::move(connected), index});
      }
      note_failure(problem);
      try_next();
    });
    stagger_ = timer{loop_, std::chrono::milliseconds{250},
                     [self = shared_from_this()] { self->try_next(); }};
  }

  event_loop& loop_;
  tcp::resolver resolver_;
  callback<dialled_socket> done_;
  std::deque<std::pair<tcp::endpoint, size_t>> untried_;
  std::list<watched_fd> attempts_;
  int resolving_ = 0;
  bool was_refused_ = false;
  /// The last failure that was no refusal. The peer may still listen at that address, while the
  /// ones that refused lead to other hosts from here.
  std::optional<error> doubt_;
  timer deadline_;
  timer stagger_;
};

} // namespace

expected<std::shared_ptr<listener>> listener::on_tcp(event_loop& loop, const endpoint& where,
                                                     handler accepted,
                                                     const std::string& interfaces) {
  error_code problem;
  auto found = tcp::resolver{loop.context()}.resolve(where.host, std::to_string(where.port),
                                                     tcp::resolver::passive, problem);
  for (tcp::endpoint address : found) {
    auto socket = open_socket(address.protocol().family());
    socklen_t size = address.capacity();
    if (socket) {
      set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
      set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    }
    if (!socket || ::bind(socket.get(), address.data(), address.size()) != 0 ||
        ::listen(socket.get(), SOMAXCONN) != 0 ||
        ::getsockname(socket.get(), address.data(), &size) != 0) {
      problem.assign(errno, boost::system::system_category());
      continue;
    }
    auto result = std::make_shared<socket_listener>(loop, std::move(socket), std::move(accepted));
    SHARDWIRE_TRY(hosts, address.address().is_unspecified()
                             ? hosts_to_advertise(address.address().is_v6(), interfaces)
                             : std::vector{address.address().to_string()});
    for (auto& host : hosts)
      result->endpoints.push_back({std::move(host), address.port()});
    return result;
  }
  return fail(errc::invalid_argument,
              "cannot listen on {}: {}; set SHARDWIRE_LISTEN to a free address of this host",
              to_string(where), problem.message());
}

expected<std::shared_ptr<listener>> listener::on_unix(event_loop& loop, const std::string& name,
                                                      handler accepted) {
  auto address = abstract_address(name);
  auto socket = open_socket(AF_UNIX);
  if (!socket || ::bind(socket.get(), address.data(), address.size()) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0)
    return fail(errc::unavailable, "cannot open a Unix socket: {}", errno_text(errno));
  return std::make_shared<socket_listener>(loop, std::move(socket), std::move(accepted));
}

std::string any_address() {
  return open_socket(AF_INET6) ? "::" : "0.0.0.0";
}

bool is_unix_socket(int socket) {
  int family = AF_UNIX;
  socklen_t size = sizeof family;
  ::getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &size);
  return family == AF_UNIX;
}

std::string local_host_of(int socket) {
  return end_of(socket, ::getsockname).value_or(tcp::endpoint{}).address().to_string();
}

uint64_t path_within_host(int socket, uint64_t network) {
  if (is_unix_socket(socket))
    return 0;
  auto own = end_of(socket, ::getsockname);
  auto other = end_of(socket, ::getpeername);
  if (!own || !other || (own->address() != other->address() && !other->address().is_loopback()))
    return 0;
  auto name = [](const tcp::endpoint& end) {
    return std::hash<std::string>{}(to_string(endpoint{end.address().to_string(), end.port()}));
  };
  return network + name(*own) + name(*other);
}

task dial_tcp(event_loop& loop, const std::vector<endpoint>& endpoints, duration timeout,
              callback<dialled_socket> done) {
  auto dialler = std::make_shared<tcp_dialler>(loop, std::move(done));
  dialler->start(endpoints, timeout);
  return [weak = std::weak_ptr{dialler}] {
    if (auto live = weak.lock())
      live->finish(fail(errc::cancelled, "the runtime has ended"));
  };
}

expected<unique_fd> dial_unix(const std::string& name) {
  auto address = abstract_address(name);
  auto socket = open_socket(AF_UNIX);
  if (socket && ::connect(socket.get(), address.data(), address.size()) == 0)
    return socket;
  if (errno == ECONNREFUSED)
    return fail(errc::unavailable, "it is on another host or in another network namespace");
  return fail(errc::unavailable, "cannot reach its Unix socket: {}", errno_text(errno));
}

} // namespace shardwire
