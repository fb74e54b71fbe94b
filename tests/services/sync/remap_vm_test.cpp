// On Soft-RoCE, whose registrations pin pages as a NIC's do.

#include "services/sync/remap_scenario.hpp"
#include "transport/agent.hpp"
#include "transport/mapped_pages.hpp"

namespace shardwire::test {
namespace {

TEST(remapped_weights, arrive_over_real_verbs) {
  constexpr int64_t size = 256 << 10;
  auto allocate = [] {
    auto memory = mapped_pages(size);
    return remappable{memory, [memory] { map_pages(size, memory.base); }};
  };
  // The kernel does not tell old pages from new, so this sees only those that pile up.
  auto pins_more = [at_first = int64_t{0}]() mutable {
    at_first = at_first == 0 ? pinned_bytes() : at_first;
    return pinned_bytes() >= at_first + size;
  };
  remap_scenario{{.transport = "verbs"}, allocate, pins_more}.run();
}

} // namespace
} // namespace shardwire::test
