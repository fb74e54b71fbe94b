#pragma once

#include <optional>
#include <unordered_map>

#include "shardwire/transport/engine/service.hpp"

namespace shardwire {

/// The owner's side of every connection: the sessions of its back ends, and the service.
class session_table {
public:
  void open(const backend_context& context, link_table& links, const backend_list& backends);
  void revoke(uint64_t generation);
  void close();
  void add(uint64_t id, const std::shared_ptr<session>& opened);

private:
  /// Nothing for a request that cannot be read.
  std::optional<future<service_reply>> answer(std::string& request, uint64_t peer);
  future<service_reply> fence(const std::vector<uint64_t>& ids);
  service_reply check(const std::vector<buffer_name>& names);
  future<service_reply> notify(std::vector<buffer_name> names, uint64_t tag, uint64_t writer);
  future<service_reply> apply(const atomic_request& request);

  buffer_table* buffers_ = nullptr;
  std::unordered_map<uint64_t, std::weak_ptr<session>> sessions_;
};

} // namespace shardwire
