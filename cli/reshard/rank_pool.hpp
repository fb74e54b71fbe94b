#pragma once

#include "shardwire/cli/progress_bar.hpp"
#include "shardwire/cli/reshard/rank_protocol.hpp"
#include "shardwire/runtime/mesh/mesh.hpp"

namespace shardwire {

/// The launcher's side of the ranks: a mesh on this host, with the sources first, on which it runs
/// steps. Every wait ends when a rank dies or freezes, or when the user interrupts.
class rank_pool {
public:
  struct call {
    size_t member = 0;
    std::string argument;
  };

  /// Makes the launcher's runtime, and so refuses bad settings before any process starts. What
  /// the ranks print goes above `bar`, which must outlive the pool.
  static expected<std::unique_ptr<rank_pool>> create(settings options, progress_bar& bar);
  ~rank_pool();

  expected<void> launch(size_t sources, size_t destinations);

  /// Runs a step on several ranks at once. `progress`, if set, hears how many bytes they have
  /// loaded or moved since they started.
  expected<std::vector<std::string>> run(rank_step step, const std::vector<call>& calls,
                                         const std::function<void(int64_t)>& progress = {});

  /// Fails if a rank has died or frozen, or the user has interrupted.
  expected<void> check();

private:
  explicit rank_pool(progress_bar& bar) : bar_(bar) {}

  std::string name_of(size_t member) const;
  unexpected blame(size_t member, error failure);

  progress_bar& bar_;
  std::shared_ptr<const runtime_ref> wire_;
  std::optional<proc_mesh> procs_;
  size_t sources_ = 0;
  std::vector<caf::actor> ranks_;
  dims progress_;
  promise<rank_state> first_fault_;
};

} // namespace shardwire
