#pragma once

#include "services/sync/cast.hpp"
#include "shardwire/base/encoding/json.hpp"
#include "shardwire/runtime/process_group.hpp"

namespace shardwire::test {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(part, rank, ranks, side, shareable)

/// A trainer or a generator in a process of its own. peer_main.cpp has the commands.
class remote {
public:
  explicit remote(const settings& options);

  publisher_handle train(publish_mode mode, const part& own, const std::string& name = "");
  void generate(const std::vector<publisher_handle>& sources, const part& own);

  /// Throws if the process does.
  json call(const std::string& action, json command = json::object());

  void freeze();
  void resume();
  void kill();

private:
  unique_fd socket_;
  std::unique_ptr<process_group> process_;
};

} // namespace shardwire::test
