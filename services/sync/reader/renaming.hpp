#pragma once

/// The option `rename` of a subscriber or a stream is a function that gives each of the sources'
/// tensors the name by which the reader knows it, or drops the tensor. It applies first, so the
/// destinations, `ignore` and `parts` all use the new names. It runs on a thread of its own when a
/// plan is made for new sources, and so runs again after `set_sources`.
///
/// If two tensors get the same new name, the pull fails with a plan error that names both. Other
/// plan errors give the new name, and add what the sources call the tensor. An error from the
/// trainer's side, such as a write with no `retract`, has the trainer's name for the tensor.

#include "shardwire/base/async/worker_pool.hpp"
#include "shardwire/services/sync/listing.hpp"

namespace shardwire::sync {

/// Gives the planner the sources' catalogs under the reader's names, so that nothing after it needs
/// to know about renaming.
///
/// Entries keep their numbers, since requests to a source use those. So a tensor that is dropped
/// stays too, under a name that matches `dropped_glob`.
class renaming {
public:
  static constexpr auto dropped_glob = "* (dropped by rename)";

  /// `finished` runs on the current executor, whenever the function has returned.
  renaming(renamer rename, task finished)
      : rename_(std::make_shared<renamer>(std::move(rename))), finished_(std::move(finished)) {}
  ~renaming() { is_running() ? thread_.detach() : thread_.join(); }

  /// False while the reader's function runs, which it does only for other catalogs than last time.
  expected<bool> advance(const catalog_list& offers);
  bool is_running() const { return running_ && !running_->done(); }

  /// These three are for the catalogs for which `advance` has last given true.
  std::shared_ptr<const catalog> renamed(const catalog& offered) const;
  /// Equal for readers that rename alike.
  const std::string& signature() const { return table_->signature; }
  /// Adds what the sources call the error's tensor.
  error explain(error failure) const;

private:
  using name_list_ptr = std::shared_ptr<const catalog::name_list>;

  struct table {
    std::map<name_list_ptr, name_list_ptr> lists;
    std::string signature;
  };

  static expected<std::shared_ptr<const table>> make_table(const renamer& rename,
                                                           const catalog_list& offers);

  std::shared_ptr<const renamer> rename_;
  task finished_;
  catalog_list offers_; ///< Of the table that is being made, or else of `table_`.
  std::shared_ptr<const table> table_;
  std::optional<future<std::shared_ptr<const table>>> running_;
  worker_pool thread_{1};
};

} // namespace shardwire::sync
