#include "shardwire/transport/backend.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/memory/page_identity.hpp"

namespace shardwire {

expected<void> channel::reaches_gpu(const transfer_piece&, const buffer_route&) const {
  return fail(errc::unavailable, "it moves host memory only");
}

std::unique_ptr<registration> plain_registration(const memory_range& range) {
  auto result = std::make_unique<registration>();
  result->remote_base = reinterpret_cast<uintptr_t>(range.begin);
  return result;
}

region register_everywhere(const backend_list& backends, const memory_range& range) {
  region result{range};
  result.registrations.reserve(backends.size());
  result.gpu_blocks = gpu_blocks_in(range);
  for (const auto& one : backends) {
    result.registrations.push_back(range.device.kind == device_kind::cpu ||
                                           !one->gpu_route().empty()
                                       ? one->register_memory(range)
                                       : fail(errc::unavailable, "it moves host memory only"));
    result.holds_pages |= one->needs_local_registration() && result.registrations.back();
  }
  return result;
}

} // namespace shardwire
