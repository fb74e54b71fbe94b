#pragma once

// A trainer, a relay and the relay's reader, whose weights are freed and mapped again in place.

#include "services/sync/start_node.hpp"
#include "shardwire/base/encoding/json.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {

struct remappable {
  view memory;
  std::function<void()> remap;
};

/// A generator that takes commands, so that it can be in another process.
class remapping_generator {
public:
  remapping_generator(const settings& options, const publisher_handle& source, remappable live)
      : node_(start_node(options)),
        live_(std::move(live)),
        in_(must(node_->make_subscriber({source}, {{"w", live_.memory}}))) {}

  json operator()(const std::string& command) const {
    if (command == "invalidate")
      must(in_.invalidate().get());
    if (command == "remap")
      live_.remap();
    if (command != "pull")
      return true;
    auto version = must(in_.pull().get());
    auto wanted = filled(must(view::allocate(dtype::u8, live_.memory.geometry.shape)), version);
    return {{"version", version},
            {"is_right", bytes_of(live_.memory) == bytes_of(wanted)},
            {"relayed", in_.last_pull().relayed_bytes}};
  }

private:
  node_ptr node_;
  remappable live_;
  subscriber in_;
};

struct remap_scenario {
  using commands = std::function<json(const std::string&)>;

  settings options;
  std::function<remappable()> allocate;
  /// Whether anything still keeps pages that were replaced. It is first asked before any are.
  std::function<bool()> holds_former_pages;
  /// By default the relay is in this process.
  std::function<commands(const publisher_handle&)> start_relay;

  void run() const {
    auto trainer = start_node(options);
    auto offered = allocate();
    auto out =
        must(trainer->make_publisher(weights{{"w", offered.memory}}, publish_mode::zero_copy));
    auto relay = start_relay ? start_relay(out.handle())
                             : commands{remapping_generator{options, out.handle(), allocate()}};
    remapping_generator reader{options, out.handle(), allocate()};
    int64_t version = 0;
    auto pull = [&](const commands& generator) {
      auto result = generator("pull");
      EXPECT_EQ(result["version"], version);
      EXPECT_TRUE(result["is_right"].get<bool>()) << "version " << version;
      return result["relayed"].get<int64_t>();
    };
    // Gives whether the reader was served by the relay, or else needs none as it is on this host.
    auto step = [&] {
      must(out.retract().get());
      filled(offered.memory, ++version);
      must(out.publish(version).get());
      pull(relay);
      return pull(std::ref(reader)) > 0 || options.transport == "shm";
    };
    EXPECT_TRUE(step());
    EXPECT_FALSE(holds_former_pages());

    must(out.retract().get());
    offered.remap();
    EXPECT_FALSE(holds_former_pages()) << "after the trainer's offload";
    EXPECT_TRUE(step());

    relay("invalidate");
    relay("remap");
    EXPECT_FALSE(holds_former_pages()) << "after the relay's sleep";
    EXPECT_TRUE(step());

    relay("remap"); // These have no `invalidate`.
    reader("remap");
    step();
    EXPECT_TRUE(step());
    EXPECT_TRUE(eventually([&] { return !holds_former_pages(); }));

    relay("remap"); // With no newer version, so that both believe they hold it.
    reader("remap");
    pull(relay);
    pull(std::ref(reader));
  }
};

} // namespace shardwire::test
