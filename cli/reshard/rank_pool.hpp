#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardwire/cli/reshard/rank_protocol.hpp"
#include "shardwire/base/settings.hpp"

namespace shardwire {

/// The launcher's side of the ranks: it starts them, runs steps on them, and watches over them.
/// Every wait ends when a rank dies or freezes, or when the user interrupts.
class rank_pool {
public:
  struct member {
    std::string role; ///< "source" or "destination".
    int64_t rank = 0;
  };

  struct call {
    size_t member = 0;
    std::string argument;
  };

  /// Makes the launcher's runtime, and so refuses bad settings before any process starts.
  static expected<std::unique_ptr<rank_pool>> create(settings options);

  virtual ~rank_pool() = default;

  virtual expected<void> launch(std::vector<member> members) = 0;

  /// Runs a step on several ranks at once. `progress`, if set, hears how many bytes they have
  /// loaded or moved since they started.
  virtual expected<std::vector<std::string>> run(
      rank_step step, const std::vector<call>& calls,
      const std::function<void(int64_t)>& progress = {}) = 0;

  /// Fails if a rank has died or the user has interrupted.
  virtual expected<void> check() = 0;
};

} // namespace shardwire
