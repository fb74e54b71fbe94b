#pragma once

#include <map>
#include <memory>
#include <string>

#include "shardwire/base/settings.hpp"
#include "shardwire/net/auth/handshake.hpp"
#include "shardwire/net/sockets/sockets.hpp"

namespace shardwire {

/// Makes and accepts every connection of a runtime, and hands it on once the token is proved.
/// A connection's purpose picks its handler. Only `self` may be used off the loop.
class gateway {
public:
  using handler = std::function<void(connection)>;

  explicit gateway(event_loop& loop) : loop_(loop) {}

  expected<void> open(const settings& options);

  /// Also accepts on a Unix socket, over which descriptors can be passed.
  expected<void> open_unix();

  /// Stops listening, and fails the connections that are still being made.
  void close();

  const peer_id& self() const { return self_; }

  /// Where it listens, which the setting `advertise` does not change.
  const std::vector<endpoint>& listening() const { return listening_; }

  /// An empty handler ends the service, which tells later diallers that this runtime has ended.
  void serve(const std::string& purpose, handler accepted);

  /// Says what the connections of a purpose carry. Without this they never get TLS.
  void protect(const std::string& purpose, traffic carries) { services_[purpose].second = carries; }

  void dial(const peer_id& peer, const std::string& purpose, callback<connection> done);
  void dial_unix(const peer_id& peer, const std::string& purpose, const callback<connection>& done);

private:
  void greet(unique_fd socket);
  void dial_any(const peer_id& peer, const std::string& purpose, callback<connection> done,
                int tries = 0);
  void dial_locally(const peer_id& peer, const std::string& purpose,
                    const callback<connection>& done, int tries);
  /// If the peer turns this dialler away, `again` runs after a pause in place of `done`.
  void prove(unique_fd socket, uint64_t wanted, const std::string& purpose,
             callback<connection> done, int tries, task again);
  error explain(error failure, const peer_id& peer) const;

  event_loop& loop_;
  peer_id self_;
  std::vector<endpoint> listening_;
  credentials own_;
  duration timeout_{};
  std::vector<std::shared_ptr<listener>> tcp_;
  std::shared_ptr<listener> unix_;
  std::map<std::string, std::pair<handler, traffic>> services_;
  /// Ways to abandon what is under way, oldest first: for strangers, and for all else.
  std::map<uint64_t, task> unproved_;
  std::map<uint64_t, task> attempts_;
  uint64_t last_attempt_ = 0;
};

} // namespace shardwire
