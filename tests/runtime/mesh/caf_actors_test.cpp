#include "runtime/mesh/fixture.hpp"
#include "shardwire/runtime/shardwire.hpp"

namespace shardwire::test {

namespace {

TEST_F(Mesh, AnApplicationsOwnTypedActorIsHostedFoundAndMonitored) {
  auto procs = launch("n=2");
  auto adders = done(procs.spawn("adders", "adder", 100));
  std::vector<caf::actor> found;
  for (int64_t rank = 0; rank < 2; ++rank) {
    found.push_back(done(find_actor(*wire, must(adders.slice("n", rank)))));
    EXPECT_EQ(done(ask<int64_t>(found.back(), int64_t{10})), 110 + rank);
  }
  promise<void> monitored;
  found[0]->attach_functor([monitored] { monitored.set({}); });
  signal_rank(procs, 1, SIGKILL);
  EXPECT_TRUE(fails_with(ask<int64_t>(found[1], int64_t{0}).get(20s), errc::peer_lost));
  done(must(adders.slice("n", 0)).stop());
  done(monitored.get_future());
}

TEST_F(Mesh, AClassWithEndpointsTakesCafRequests) {
  auto all = probes("n=1");
  auto one = caf::actor_cast<mesh_actor>(done(find_actor(*wire, all)));
  EXPECT_EQ(done(ask<endpoint_result>(one, endpoint_call{"scale", {0.5, 4}})).value, 2.0);
  EXPECT_TRUE(fails_with(ask<endpoint_result>(one, endpoint_call{"raise", "oh"}).get(20s),
                         errc::actor, "oh"));
  EXPECT_TRUE(fails_with(ask<endpoint_result>(one, endpoint_call{"scael"}).get(20s),
                         errc::not_found, "did you mean scale"));
}

} // namespace

} // namespace shardwire::test
