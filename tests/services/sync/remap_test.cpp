#include "services/sync/remap_scenario.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"
#include "transport/mapped_pages.hpp"

namespace shardwire::test {
namespace {

constexpr int64_t remapped_bytes = 256 << 10;

TEST(remapped_weights, arrive_through_a_nic_and_leave_no_old_pages_registered) {
  fake_verbs nics{{{"fake0"}}};
  auto allocate = [&] {
    auto memory = mapped_pages(remapped_bytes);
    return remappable{memory, [&nics, memory] { nics.remap(memory.base, remapped_bytes); }};
  };
  remap_scenario{{.transport = "verbs"}, allocate, [&] { return nics.holds_former_pages(); }}.run();
}

TEST(remapped_weights, cost_no_new_registration_where_nothing_holds_pages) {
  auto node = start_node("shm");
  auto offered = mapped_pages(remapped_bytes);
  auto out = must(node->make_publisher(weights{{"w", offered}}, publish_mode::zero_copy));
  for (int64_t version : {1, 2, 3}) {
    must(out.retract().get());
    map_pages(remapped_bytes, offered.base);
    filled(offered, version);
    must(out.publish(version).get());
  }
  EXPECT_EQ(node->statistics().registrations, 1);
}

} // namespace
} // namespace shardwire::test
