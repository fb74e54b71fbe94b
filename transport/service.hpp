#pragma once

// Requests that the owner's loop answers itself, whatever back end moves the bytes.

#include <deque>
#include <unordered_map>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/net/control_connection.hpp"

namespace shardwire {

inline constexpr std::string_view service_purpose = "service";

/// The asking side, to one peer. It dials on its first call, and answers come in order.
class service_client : public std::enable_shared_from_this<service_client> {
public:
  service_client(const backend_context& context, peer_id peer, task on_closed)
      : context_(context), peer_(std::move(peer)), on_closed_(std::move(on_closed)) {}

  void call(control_type type, std::string payload, callback<std::string> done);
  void close(const error& reason);

private:
  void connected(expected<connection> dialled);

  backend_context context_;
  peer_id peer_;
  task on_closed_;
  std::shared_ptr<control_connection> control_;
  std::vector<std::pair<control_type, std::string>> unsent_;
  std::deque<callback<std::string>> waiting_;
};

/// The owner's sessions, of every back end.
class session_table {
public:
  /// Accepts connections for each back end, and for the service.
  void open(const backend_context& context, const backend_list& backends);
  void revoke(uint64_t generation);
  void close();

private:
  void add(uint64_t id, const std::shared_ptr<session>& opened);
  bool answer(control_connection& control, const control_message& request);

  std::unordered_map<uint64_t, std::weak_ptr<session>> sessions_;
};

} // namespace shardwire
