#include "shardwire/transport/executor/staging_plan.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/copy_pattern.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire {

expected<staging_plan> staging_plan::within(int64_t budget) {
  constexpr int64_t smallest_budget = 64 << 10;
  constexpr int64_t largest_slot = 4 << 20;
  constexpr int64_t landing_slots = 4;
  if (budget < smallest_budget)
    return fail(errc::invalid_argument, "staging_budget is {} bytes; make it at least 64 KiB",
                budget);
  // A ring is then whole pages, so that no rounding takes it past the budget.
  auto step = aligned_for_any_dtype(1) * 16;
  auto slot = std::min(budget / 16, largest_slot) / step * step;
  return staging_plan{slot, (budget / slot - landing_slots) / ring_slots, landing_slots};
}

int64_t staging_plan::ring_bytes() const {
  return ring_slots * slot_bytes;
}

int64_t shortest_direct_run(std::string_view transport, bool mappable) {
  if (transport == "verbs") // Each row is a work request.
    return 32 << 10;
  if (transport == "local" || (transport == "shm" && mappable)) // Only a transpose is slow.
    return 32;
  return 4 << 10; // The kernel walks a list of rows.
}

bool is_cast_by_reader(const geometry& from, const geometry& to, std::string_view transport,
                       bool mappable) {
  constexpr int64_t shortest_row = 128;
  if (from.type == to.type || transport != "shm" || !mappable)
    return false;
  auto pattern = copy_pattern::between(from, to);
  return pattern.runs() == 1 || pattern.run >= shortest_row;
}

int64_t runs_of(const geometry& target) {
  return copy_pattern::between(geometry::dense(target.type, target.shape), target).runs();
}

bool needs_landing(std::string_view transport, int64_t bytes, int64_t runs) {
  return runs > 1 && bytes < runs * shortest_direct_run(transport, true);
}

} // namespace shardwire
