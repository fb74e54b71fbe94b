#pragma once

#include "shardwire/services/tables/migration.hpp"

namespace shardwire::tables {

/// One rank's way from plan to plan. `reshard` and `settle` block, and are for one thread at a
/// time; the rest is for any.
class resharder {
public:
  resharder(services given, table_list all, table_layout first, table_options chosen,
            device_context home);

  expected<void> fill() { return keeper_.fill(layout_, options_.rank); }
  expected<void> connect(std::vector<tables_handle> ranks);

  /// A plan that is an error still takes its turn, so that the other ranks hear of it.
  expected<reshard_report> reshard(commit_round& call, const expected<table_plan>& plan,
                                   gpu_stream stream, std::optional<int64_t> step);
  expected<bool> settle(commit_round& call, plan_choice choice);

  expected<std::vector<table_shard>> shards();
  table_status status() const;
  old_shard_watch& old_shards() { return keeper_.old_shards; }

  services wire;
  const std::shared_ptr<group_state> others = std::make_shared<group_state>();

private:
  expected<table_layout> check(const expected<table_plan>& plan);
  proposal proposal_of(const expected<table_layout>& next) const;
  expected<void> run_hook(const table_hook& hook, std::string_view name) const;
  expected<void> move(commit_round& call, gpu_stream stream);
  expected<void> conclude(bool commits);
  void enter(table_phase phase);
  error with_losses(error failure) const;

  const table_list tables_;
  const table_options options_;
  shard_storage keeper_;
  std::optional<migration> migration_;
  std::vector<std::string> changing_;
  round_id open_round_; ///< The last round that got as far as moving.
  bool has_committed_ = false;

  /// For writing these, and for reading them or lending shards from another thread.
  mutable std::mutex mutex_;
  table_phase phase_ = table_phase::settled;
  table_layout layout_;
  table_layout next_layout_;
};

} // namespace shardwire::tables
