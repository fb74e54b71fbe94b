#include "shardwire/transport/memory/registration.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

address_range range_of(const view& tensor) {
  auto hull = *tensor.geometry.hull();
  return {tensor.base + hull.begin, tensor.base + hull.end};
}

expected<void> region::complete() const {
  for (const auto& one : registrations)
    if (!one && (range.device.kind == device_kind::cpu || one.error().code != errc::unavailable))
      return unexpected{one.error()};
  return {};
}

expected<void> pin::usable_by(size_t backend, access_rights rights) const {
  for (const auto& one : parts) {
    const auto& held = one.home->registrations[backend];
    SHARDWIRE_CHECK(held);
    if (rights == access_rights::read_write && !(*held)->writable)
      return fail(errc::access, "the memory is mapped read-only; use writable memory");
  }
  return {};
}

bool pin::holds_pages() const {
  return std::ranges::any_of(parts, [](const part& one) { return one.home->holds_pages; });
}

std::vector<extent> pin::extents(size_t backend) const {
  std::vector<extent> result;
  for (const auto& one : parts) {
    const auto& held = **one.home->registrations[backend];
    auto base = held.remote_base + (one.range.begin - one.home->range.begin);
    auto length = static_cast<uint64_t>(one.range.size());
    if (!result.empty() && result.back().keys == held.keys &&
        result.back().base + result.back().length == base)
      result.back().length += length;
    else
      result.push_back({base, length, held.keys});
  }
  return result;
}

} // namespace shardwire
