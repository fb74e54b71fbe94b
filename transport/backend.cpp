#include "shardwire/transport/backend.hpp"

namespace shardwire {

std::unique_ptr<registration> plain_registration(const memory_range& range) {
  auto result = std::make_unique<registration>();
  result->remote_base = reinterpret_cast<uintptr_t>(range.begin);
  return result;
}

region register_everywhere(const backend_list& backends, const memory_range& range) {
  region result{range};
  result.registrations.reserve(backends.size());
  for (const auto& one : backends)
    result.registrations.push_back(one->register_memory(range));
  return result;
}

} // namespace shardwire
