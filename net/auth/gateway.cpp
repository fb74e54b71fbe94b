#include "shardwire/net/auth/gateway.hpp"

#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/net/sockets/interfaces.hpp"

namespace shardwire {
namespace {

/// Beyond this many, the oldest makes room, so that silent strangers can neither lock members out
/// nor take the descriptors that they need.
size_t max_unproved_connections() {
  rlimit descriptors{RLIM_INFINITY, RLIM_INFINITY};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  return std::clamp<rlim_t>(descriptors.rlim_cur / 2, 1, 512);
}

std::string unix_name(uint64_t incarnation) {
  return fmt::format("shardwire-{:016x}", incarnation);
}

uint64_t loopback_network() {
  std::string boot;
  std::ifstream{"/proc/sys/kernel/random/boot_id"} >> boot;
  struct stat space {};
  ::stat("/proc/self/ns/net", &space);
  return std::hash<std::string>{}(boot) ^ space.st_ino;
}

/// Each peer takes a few, and the usual soft limit of 1,024 would end at a few hundred peers.
void allow_every_descriptor() {
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
}

/// Whoever records a handshake can try guesses at the token on a machine of their own.
expected<void> check_token_for(const std::vector<endpoint>& endpoints, const std::string& token) {
  constexpr size_t shortest = 16;
  if (token.size() >= shortest || std::ranges::all_of(endpoints, &endpoint::is_loopback))
    return {};
  return fail(errc::auth,
              "a token of fewer than {} characters could be guessed by whoever sees the network; "
              "give every process SHARDWIRE_TOKEN from `openssl rand -hex 16`",
              shortest);
}

error ended() {
  return {errc::cancelled, "the runtime has ended"};
}

} // namespace

expected<void> gateway::open(const settings& options) {
  SHARDWIRE_TRY(token, options.token.empty() ? user_token() : options.token);
  allow_every_descriptor();
  auto accepted = [this](unique_fd socket) { greet(std::move(socket)); };
  std::vector<std::shared_ptr<listener>> bound;
  for (auto text : split(options.listen, ',')) {
    SHARDWIRE_TRY(where, endpoint::parse(text));
    SHARDWIRE_TRY(one, listener::on_tcp(loop_, where, accepted, options.interfaces));
    listening_.insert(listening_.end(), one->endpoints.begin(), one->endpoints.end());
    bound.push_back(one);
  }
  SHARDWIRE_CHECK(check_token_for(listening_, token));
  self_ = {random_id(), listening_, loopback_network()};
  if (!options.advertise.empty()) {
    self_.endpoints.clear();
    for (auto text : split(options.advertise, ',')) {
      SHARDWIRE_TRY(advertised, endpoint::parse(text));
      if (advertised.port == 0)
        advertised.port = bound.front()->endpoints.front().port;
      self_.endpoints.push_back(advertised);
    }
  }
  own_ = {token, self_.incarnation, self_.network,
          options.encrypt == "off"   ? traffic::plain
          : options.encrypt == "all" ? traffic::bulk
                                     : traffic::control};
  timeout_ = options.connect_timeout;
  tcp_ = bound;
  return {};
}

expected<void> gateway::open_unix() {
  SHARDWIRE_TRY(bound, listener::on_unix(loop_, unix_name(self_.incarnation),
                                         [this](unique_fd s) { greet(std::move(s)); }));
  unix_ = bound;
  return {};
}

void gateway::close() {
  tcp_.clear();
  unix_.reset();
  services_.clear();
  for (auto* attempts : {&unproved_, &attempts_})
    for (const auto& [number, abandon] : std::exchange(*attempts, {}))
      abandon();
}

void gateway::serve(const std::string& purpose, handler accepted) {
  services_[purpose].first = std::move(accepted);
}

void gateway::greet(unique_fd socket) {
  if (unproved_.size() >= max_unproved_connections())
    unproved_.extract(unproved_.begin()).mapped()();
  auto number = ++last_attempt_;
  auto hand_on = [this, number](expected<connection> proved) {
    unproved_.erase(number);
    attempts_.erase(number);
    // The service may have ended while TLS was being set up.
    if (auto accepted = proved ? services_.at(proved->purpose).first : nullptr)
      accepted(std::move(*proved));
  };
  auto attempt = std::make_shared<handshake>(loop_, std::move(socket), own_, timeout_, hand_on);
  unproved_[number] = [attempt] { attempt->abandon(ended()); };
  attempt->accept([this, number](const std::string& purpose) -> service_terms {
    // It has proved the token, so it need not make room while it sets up TLS.
    attempts_.insert(unproved_.extract(number));
    auto found = services_.find(purpose);
    if (found == services_.end())
      return {};
    const auto& [accepted, carries] = found->second;
    return {accepted ? service_state::offered : service_state::ended, carries};
  });
}

void gateway::prove(unique_fd socket, uint64_t wanted, const std::string& purpose,
                    callback<connection> done, int tries, task again) {
  constexpr int most_tries = 8;
  auto number = ++last_attempt_;
  auto own = std::make_shared<std::weak_ptr<handshake>>();
  auto attempt = std::make_shared<handshake>(
      loop_, std::move(socket), own_, timeout_,
      [=, this, done = std::move(done), again = std::move(again)](expected<connection> proved) {
        attempts_.erase(number);
        if (!own->lock()->was_turned_away() || tries + 1 == most_tries)
          return done(std::move(proved));
        // A random pause, so that a crowd of members does not come back all at once.
        std::chrono::milliseconds pause{random_id() % (20U << tries)};
        auto waiting = std::make_shared<timer>(loop_, pause, [this, number, again] {
          attempts_.erase(number);
          again();
        });
        attempts_[number] = [waiting, done] { done(unexpected{ended()}); };
      });
  *own = attempt;
  attempts_[number] = [attempt] { attempt->abandon(ended()); };
  attempt->dial(purpose, wanted);
}

void gateway::dial(const peer_id& peer, const std::string& purpose, callback<connection> done) {
  dial_any(peer, purpose, [this, peer, done = std::move(done)](expected<connection> result) {
    done(result ? std::move(result) : unexpected{explain(result.error(), peer)});
  });
}

void gateway::dial_any(const peer_id& peer, const std::string& purpose, callback<connection> done,
                       int tries) {
  if (tcp_.empty())
    return done(unexpected{ended()});
  if (auto safe = check_token_for(peer.endpoints, own_.token); !safe)
    return done(unexpected{safe.error()});
  auto number = ++last_attempt_;
  auto connected = [this, number, peer, purpose, tries,
                    done = std::move(done)](expected<dialled_socket> dialled) {
    attempts_.erase(number);
    if (!dialled)
      return done(unexpected{dialled.error()});
    auto others = peer;
    others.endpoints.erase(others.endpoints.begin() + static_cast<ptrdiff_t>(dialled->endpoint));
    prove(
        std::move(dialled->socket), peer.incarnation, purpose,
        [this, others, purpose, done,
         where = peer.endpoints[dialled->endpoint]](expected<connection> proved) {
          if (proved)
            proved->reached = where;
          if (proved || others.endpoints.empty() || proved.error().code == errc::unavailable)
            return done(std::move(proved));
          // An address such as a container bridge's may lead to another process from here.
          dial_any(others, purpose,
                   [done, first = proved.error()](expected<connection> second) mutable {
                     if (second)
                       return done(std::move(second));
                     first.is_peer_gone = first.is_peer_gone && second.error().is_peer_gone;
                     done(unexpected{first});
                   });
        },
        tries, [=, this] { dial_any(peer, purpose, done, tries + 1); });
  };
  attempts_[number] = dial_tcp(loop_, peer.endpoints, timeout_, std::move(connected));
}

void gateway::dial_unix(const peer_id& peer, const std::string& purpose,
                        const callback<connection>& done) {
  dial_locally(peer, purpose, done, 0);
}

void gateway::dial_locally(const peer_id& peer, const std::string& purpose,
                           const callback<connection>& done, int tries) {
  auto socket =
      !tcp_.empty() ? shardwire::dial_unix(unix_name(peer.incarnation)) : unexpected{ended()};
  if (socket)
    prove(std::move(*socket), peer.incarnation, purpose, done, tries,
          [=, this] { dial_locally(peer, purpose, done, tries + 1); });
  else
    done(unexpected{socket.error()});
}

error gateway::explain(error failure, const peer_id& peer) const {
  failure.peer = to_string(peer);
  if (peer.network == 0 || peer.network == self_.network || failure.code == errc::cancelled ||
      failure.code == errc::unavailable)
    return failure;
  // What this host says at an address of its own is no news of a peer on another.
  auto leads_here = [own = own_addresses()](const endpoint& where) {
    return where.is_loopback() || std::ranges::count(own, where.host, &interface_address::host) > 0;
  };
  if (std::ranges::all_of(peer.endpoints, leads_here)) {
    failure.code = errc::peer_lost;
    failure.is_peer_gone = false;
    failure.cause = std::ranges::all_of(peer.endpoints, &endpoint::is_loopback)
                        ? "it listens only on the loopback of another host; start it with "
                          "SHARDWIRE_LISTEN set to an address of its host, or to 0.0.0.0"
                        : "it is on another host, but this host has the same address, as happens "
                          "with a container bridge such as docker0; start it with SHARDWIRE_LISTEN "
                          "set to an address that this host can reach";
  }
  return failure;
}

} // namespace shardwire
