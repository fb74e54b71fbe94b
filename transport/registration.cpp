#include "shardwire/transport/registration.hpp"

#include <algorithm>

#include "shardwire/tensor/fail.hpp"

namespace shardwire {

expected<void> pin::usable_by(size_t backend, access_rights rights) const {
  for (const auto& part : regions) {
    SHARDWIRE_CHECK(part->registrations[backend]);
    if (rights == access_rights::read_write && !(*part->registrations[backend])->writable)
      return fail(errc::access, "the memory is mapped read-only; use writable memory");
  }
  return {};
}

std::vector<extent> pin::extents(size_t backend) const {
  std::vector<extent> result;
  for (const auto& part : regions) {
    const auto& held = **part->registrations[backend];
    auto* first = std::max(begin, part->range.base);
    auto* last = std::min(end, part->range.end());
    result.push_back({held.remote_base + (first - part->range.base),
                      static_cast<uint64_t>(last - first), held.keys});
  }
  return result;
}

} // namespace shardwire
