#pragma once

#include <optional>

#include "shardwire/cli/console.hpp"
#include "shardwire/cli/progress_bar.hpp"
#include "shardwire/cli/reshard/rank_pool.hpp"
#include "shardwire/cli/reshard/reshard_request.hpp"
#include "shardwire/cli/reshard/verifier.hpp"
#include "shardwire/tensor/io/model_files.hpp"

namespace shardwire {

struct repeat_result {
  double seconds = 0;
  transfer_report moved; ///< Summed over the destinations.
  int64_t registrations = 0;
  int64_t packed_bytes = 0;
  int64_t relayed_bytes = 0;
  std::map<std::string, int64_t> gpu_bytes_by_route;
};

/// The configuration, tokenizer files and the like that go with the result of a request.
model_files read_output_files(const checkpoint& model, const reshard_request& request);

/// One model on two meshes of local processes. The launcher never touches a tensor until it
/// verifies.
class reshard_job {
public:
  /// Checks everything that can be checked without a process.
  static expected<std::unique_ptr<reshard_job>> prepare(const reshard_request& request,
                                                        const settings& options, progress_bar& bar);

  /// Starts the ranks, and has the sources load their shards.
  expected<void> start();

  /// Poisons the destinations, moves every byte, and notes what arrived.
  expected<void> repeat(std::string_view activity);

  /// Writes a rank file for each destination, as the last repeat left it.
  expected<void> save(const std::filesystem::path& folder);

  /// Holds every repeat, and the saved files, against the model file.
  expected<void> verify();

  const std::vector<repeat_result>& repeats() const { return repeats_; }
  size_t tensors() const { return model_.tensors.size(); }
  size_t sources() const { return source_bytes_.size(); }

  /// What `--json` prints.
  expected<json> describe();

private:
  explicit reshard_job(progress_bar& bar) : bar_(bar) {}

  expected<void> check_size() const;
  expected<void> assign_ranks();
  expected<std::string> identify_set(const model_files& files);
  std::vector<rank_pool::call> on_sources(const std::string& argument = {}) const;
  std::vector<rank_pool::call> on_destinations(const std::string& argument = {}) const;
  std::function<void(int64_t)> shown_as(std::string_view activity, int64_t before, int64_t total);

  progress_bar& bar_;
  reshard_request request_;
  int gpus_ = 0; ///< How many the ranks take in turn.
  int64_t staging_budget_ = 0;
  checkpoint model_;
  checkpoint result_; ///< What the destinations hold of it.
  layout from_;
  layout to_;
  dims source_bytes_;
  dims destination_bytes_;
  std::unique_ptr<rank_pool> pool_;
  std::vector<publisher_handle> sources_;
  std::vector<repeat_result> repeats_;
  /// Each different outcome, by the first repeat that gave it.
  std::map<size_t, std::vector<std::string>> arrived_;
  std::vector<std::filesystem::path> files_;
  bool verified_ = false;
};

} // namespace shardwire
