#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardwire/transport/net/control_connection.hpp"
#include "shardwire/transport/peer.hpp"

namespace shardwire {

/// The sending side of a link to one runtime, for any thread. Frames arrive whole and in order, or
/// the link is lost. A lost link stays lost, and `link_table` makes a new one on demand.
class peer_link {
public:
  explicit peer_link(peer_id address)
      : incarnation_(address.incarnation), address_(std::move(address)) {}

  uint64_t incarnation() const { return incarnation_; }

  /// The address that was dialled, or else the one that the peer gave.
  peer_id address() const;

  /// A frame waits while the link opens, and is dropped once the link is lost.
  void send(std::string frame);

private:
  friend class link_table;

  /// Has no effect if an address is known already.
  void learn_address(const peer_id& address);
  void open(std::shared_ptr<control_connection> connection);
  void end();
  bool has_waiting_frames() const;
  void write(const std::string& frame);

  const uint64_t incarnation_;
  mutable std::mutex mutex_;
  peer_id address_;
  std::shared_ptr<control_connection> connection_;
  std::vector<std::string> waiting_;
  bool has_ended_ = false;
};

} // namespace shardwire
