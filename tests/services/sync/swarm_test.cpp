// The tracker's decisions, on a made-up network with no clock and no thread.

#include "shardwire/services/sync/source/swarm.hpp"

#include <list>

#include "support/expect.hpp"

namespace shardwire::test {

namespace {

using namespace std::chrono_literals;
using sync::stripe_order;

/// Readers that do as they are told, in steps of time. A host's link is shared equally by the
/// stripes that it is sending.
class swarm_simulation : public ::testing::Test {
protected:
  static constexpr uint32_t stripes = 128;
  static constexpr auto step = 2ms;
  static constexpr double stripe_steps = 10; // On a link of its own.

  struct reader {
    std::string host;
    std::string layout = "all";
    std::vector<uint32_t> samples{1, 2};
    double speed = 1; ///< Of its uplink.
    bool is_frozen = false;
    std::set<uint32_t> held;
  };

  void add(int count, const std::string& layout = "all",
           const std::vector<uint32_t>& samples = {1, 2}) {
    for (int i = 0; i < count; ++i)
      readers.push_back({std::to_string(readers.size()), layout, samples});
  }

  /// In transfers of the whole model, until every reader that runs has it.
  double run(const std::function<void(int)>& at_step = [](int) {}) {
    for (uint64_t id = 0; id < readers.size(); ++id) {
      const auto& one = readers[id];
      tracker_.add(id,
                   {1,
                    "",
                    1,
                    one.host,
                    one.layout,
                    one.samples,
                    std::vector(stripes, true),
                    std::vector(stripes, false),
                    1,
                    {{{{}, id}}}},
                   now_);
      for (uint32_t i = 0; i < sync::stripes_in_flight; ++i)
        workers_.push_back({id, tracker_.ask(id, {1}, now_)});
    }
    int steps = 0;
    auto is_done = [](const reader& one) { return one.is_frozen || one.held.size() == stripes; };
    for (; !std::ranges::all_of(readers, is_done) && steps < 20'000; ++steps, now_ += step) {
      at_step(steps);
      tracker_.give_orders(now_, {});
      advance();
    }
    return steps / stripe_steps / stripes;
  }

  std::vector<reader> readers;
  int from_sources = 0;
  std::map<std::string, int> across_network; ///< Stripes, by the host that got them.

private:
  struct worker {
    uint64_t id = 0;
    future<stripe_order> order;
    double progress = 0;
    duration waited{};
  };

  /// Null for the sources.
  reader* sender_of(const stripe_order& order) {
    return order.relays.empty() ? nullptr : &readers[order.relays.back().relay.id];
  }

  void advance() {
    std::map<const reader*, int> load;
    std::vector<std::pair<worker*, stripe_order>> busy;
    for (auto& one : workers_)
      if (one.order.done() && must(one.order.get()).stripe && !readers[one.id].is_frozen)
        ++load[sender_of(busy.emplace_back(&one, must(one.order.get())).second)];
    for (auto& [own, order] : busy) {
      auto* from = sender_of(order);
      auto& to = readers[own->id];
      ASSERT_TRUE(from == nullptr || from->held.contains(*order.stripe));
      bool is_local = from != nullptr && from->host == to.host;
      own->progress += is_local ? 1
                                : (from == nullptr   ? 1
                                   : from->is_frozen ? 0
                                                     : from->speed) /
                                      stripe_steps / load[from];
      own->waited += step;
      if (own->progress >= 1) {
        to.held.insert(*order.stripe);
        from_sources += from == nullptr ? 1 : 0;
        across_network[to.host] += is_local ? 0 : 1;
        *own = {own->id, tracker_.ask(own->id, {1, {*order.stripe}}, now_)};
      } else if (from != nullptr && own->waited > duration{order.patience}) {
        *own = {own->id,
                tracker_.ask(own->id, {1, {}, order.stripe, {order.relays.back().relay.id}}, now_)};
      }
    }
  }

  sync::swarm tracker_;
  std::list<worker> workers_;
  moment now_ = moment{} + 1h;
};

TEST_F(swarm_simulation, thirty_two_replicas_take_little_longer_than_one_and_cost_one_copy) {
  add(32);
  EXPECT_LT(run(), 1.4);
  EXPECT_EQ(from_sources, stripes);
}

TEST_F(swarm_simulation, a_replica_that_freezes_holds_up_the_others_only_briefly) {
  add(8);
  EXPECT_LT(run([&](int steps) { readers[3].is_frozen = steps > 300; }), 1.6);
  EXPECT_LT(from_sources, stripes * 1.2);
}

TEST_F(swarm_simulation, a_slow_uplink_is_passed_over) {
  add(8);
  readers[0].speed = 0.05;
  EXPECT_LT(run(), 1.6);
  EXPECT_LT(from_sources, stripes * 1.2);
}

TEST_F(swarm_simulation, ranks_on_one_host_fetch_a_stripe_across_the_network_once) {
  add(8);
  for (size_t i = 0; i < readers.size(); ++i)
    readers[i].host = std::to_string(i / 4);
  run();
  EXPECT_EQ(across_network, (std::map<std::string, int>{{"0", stripes}, {"1", stripes}}));
}

TEST_F(swarm_simulation, layouts_that_share_nothing_never_wait_for_each_other) {
  add(2, "left", {1});
  add(2, "right", {2});
  EXPECT_LT(run(), 2.2); // The sources' one link carries both.
  EXPECT_EQ(from_sources, 2 * stripes);
}

} // namespace

} // namespace shardwire::test
