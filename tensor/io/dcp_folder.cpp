// The files of `torch.distributed.checkpoint.HuggingFaceStorageWriter`. They give each shard's
// offset, but neither the whole shapes nor the number of ranks.

#include <algorithm>
#include <set>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/io/missing_ranks.hpp"
#include "shardwire/tensor/io/rank_folder.hpp"
#include "shardwire/tensor/io/stored_pieces.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire {
namespace {

constexpr const char* sharding_key = "DCP_SHARDING_INFO";

/// As in "shard-00003-model-00001-of-00002.safetensors". All count from 1.
struct dcp_name {
  int64_t shard = 0; ///< The rank, plus 1.
  int64_t part = 0;
  int64_t parts = 0;

  static std::optional<dcp_name> of(const safetensors_file& file) {
    auto stem = file.path().stem().string();
    auto words = split(stem, '-');
    if (words.size() != 6 || words[0] != "shard" || words[2] != "model" || words[4] != "of")
      return std::nullopt;
    auto number = [&](size_t i) { return parse_integer(words[i]).value_or(0); };
    dcp_name name{number(1), number(3), number(5)};
    bool is_valid = name.shard > 0 && name.shard <= mesh_shape::max_ranks && name.parts > 0;
    return is_valid ? std::optional{name} : std::nullopt;
  }

  std::string text() const {
    return fmt::format("shard-{:05}-model-{:05}-of-{:05}.safetensors", shard, part, parts);
  }
};

json sharding_of(const safetensors_file& file) {
  auto text = file.metadata().find(sharding_key);
  return text == file.metadata().end() ? json{} : parse_json(text->second).value_or(json{});
}

/// Sorted by rank and part.
using dcp_files = std::map<std::pair<int64_t, int64_t>, std::shared_ptr<const safetensors_file>>;

expected<dcp_files> sort_dcp_files(const opened_files& files) {
  std::map<int64_t, int> votes;
  for (const auto& file : files) {
    auto name = dcp_name::of(*file);
    if (!name || (!file->metadata().contains(sharding_key) && !file->tensors().empty()))
      return fail(errc::invalid_argument,
                  "{} does not have the name and metadata of one rank's shard from "
                  "torch.distributed.checkpoint; keep only the files that one save with "
                  "save_distributed=True wrote",
                  file->path().string());
    ++votes[name->parts];
  }
  auto parts = std::max_element(votes.begin(), votes.end(), [](auto& a, auto& b) {
                 return a.second < b.second;
               })->first;
  dcp_files result;
  for (const auto& file : files)
    if (auto name = *dcp_name::of(*file);
        name.parts != parts || !result.try_emplace({name.shard, name.part}, file).second)
      return fail(errc::invalid_argument,
                  "{} does not belong with the other files, of {} parts for each rank; keep only "
                  "the files that one save wrote",
                  file->path().string(), parts);
  return result;
}

expected<void> add_dcp_pieces(const std::shared_ptr<const safetensors_file>& file,
                              std::map<std::string, checkpoint_tensor>& found) {
  auto sharding = sharding_of(*file);
  for (const auto& stored : file->tensors()) {
    const auto& offsets = member(member(sharding, stored.name), "saved_offsets");
    auto is_offset = [](const json& one) {
      return one.is_number_unsigned() && one.get<uint64_t>() <= INT64_MAX / 2;
    };
    if (!offsets.is_array() || offsets.size() != stored.shape.size() ||
        !std::all_of(offsets.begin(), offsets.end(), is_offset))
      return fail_tensor(errc::invalid_argument, stored.name,
                         "{} gives its offsets as {}; use the file as it was written",
                         file->path().string(), excerpt(offsets));
    auto& tensor = found.try_emplace(stored.name, checkpoint_tensor{stored}).first->second;
    SHARDWIRE_CHECK(check_tensor_count(found.size()));
    if (tensor.type != stored.type || tensor.shape.size() != stored.shape.size())
      return fail_tensor(errc::invalid_argument, stored.name,
                         "{} has it as {} with {} dimensions, but {} as {} with {}; keep only the "
                         "files that one save wrote",
                         file->path().string(), to_string(stored.type), stored.shape.size(),
                         tensor.pieces.front().file->path().string(), to_string(tensor.type),
                         tensor.shape.size());
    box region{offsets.get<dims>(), stored.shape};
    for (size_t i = 0; i < tensor.shape.size(); ++i)
      tensor.shape[i] = std::max(tensor.shape[i], region.offset[i] + region.shape[i]);
    if (!byte_count(tensor.type, tensor.shape))
      return fail_tensor(errc::invalid_argument, stored.name,
                         "its offsets in {} make it too large; use the file as it was written",
                         file->path().string());
    tensor.pieces.push_back({std::move(region), file, stored.position.begin,
                             geometry::dense(stored.type, stored.shape)});
  }
  return {};
}

/// Knows which files are there, and so which to name when a tensor is incomplete.
class dcp_inventory {
public:
  explicit dcp_inventory(const dcp_files& files)
      : files_(files), last_(*dcp_name::of(*files.rbegin()->second)) {}

  /// Each replicated tensor is in just one rank's file, so nothing else would show such a gap.
  expected<void> check_no_gap() const {
    std::set<int64_t> shards;
    std::set<int64_t> parts;
    for (const auto& [key, file] : files_) {
      shards.insert(key.first);
      parts.insert(key.second);
    }
    for (int64_t shard = 1; shard < last_.shard; ++shard)
      if (!shards.contains(shard))
        return lacks({shard, *parts.begin(), last_.parts}, {}, "a later rank has a file");
    for (int64_t part = 1; part <= last_.parts; ++part)
      if (!parts.contains(part))
        return lacks({1, part, last_.parts}, {}, "no rank has that part");
    return {};
  }

  /// A tensor that all the other ranks hold equal shards of goes on in the last rank's file.
  expected<void> check_last_part(const checkpoint_tensor& tensor) const {
    const auto& pieces = tensor.pieces;
    if (pieces.size() < 2 || std::ssize(pieces) != last_.shard - 1 ||
        pieces.back().region.shape != pieces.front().region.shape)
      return {};
    auto part = dcp_name::of(*pieces.front().file)->part;
    if (files_.contains({last_.shard, part}))
      return {};
    return lacks({last_.shard, part, last_.parts}, tensor.name, "every other rank has a shard");
  }

  /// The first file that could have had more of a tensor, which was read from `file`.
  dcp_name first_absent(const safetensors_file& file) const {
    dcp_name name{1, dcp_name::of(file)->part, last_.parts};
    while (files_.contains({name.shard, name.part}))
      ++name.shard;
    return name;
  }

  unexpected lacks(const dcp_name& name, const std::string& tensor, std::string_view sign) const {
    return fail_tensor(errc::invalid_argument, tensor,
                       "{} lacks {}, since {}; add the files of all ranks, from every host, or an "
                       "empty safetensors file for a rank that saved nothing",
                       files_.begin()->second->path().parent_path().string(), name.text(), sign);
  }

private:
  const dcp_files& files_;
  dcp_name last_;
};

} // namespace

bool is_dcp_shard(const safetensors_file& file) {
  if (!file.metadata().contains(sharding_key))
    return false;
  if (dcp_name::of(file))
    return true;
  // A save by one rank has the same metadata, with offsets of 0.
  auto sharding = sharding_of(file);
  return std::any_of(sharding.begin(), sharding.end(), [](const json& entry) {
    const auto& offsets = member(entry, "saved_offsets");
    return std::any_of(offsets.begin(), offsets.end(), [](const json& one) { return one != 0; });
  });
}

expected<void> join_dcp_shards(const opened_files& files, const rank_file_options& options,
                               checkpoint& model) {
  SHARDWIRE_TRY(sorted, sort_dcp_files(files));
  if (!options.is_folder && files.size() == 1)
    return fail(errc::invalid_argument,
                "{} has only one rank's shard of the model; name the folder with all rank files",
                files.front()->path().string());
  dcp_inventory inventory{sorted};
  SHARDWIRE_CHECK(inventory.check_no_gap());
  std::map<std::string, checkpoint_tensor> found;
  for (const auto& [key, file] : sorted) {
    SHARDWIRE_CHECK(add_dcp_pieces(file, found));
    model.rank_files.push_back(file);
  }
  // PyTorch saves just one of a shard's replicas.
  std::optional<error> repeated;
  replica_handler refuse = [&](const auto& name, const auto& kept, const auto& replica) {
    auto failure = fail_tensor(
        errc::invalid_argument, name,
        "{} and {} both hold {}; keep only the files that one save wrote, and each of them once",
        kept.file->path().string(), replica.file->path().string(), to_string(kept.region));
    repeated = failure.value();
    return expected<void>{failure};
  };
  for (auto& [name, tensor] : found) {
    SHARDWIRE_CHECK(inventory.check_last_part(tensor));
    auto first = tensor.pieces.front().file;
    if (auto tiled = tile_pieces(tensor, refuse); !tiled) {
      const auto& cause = tiled.error().cause;
      return repeated ? unexpected{*repeated}
                      : inventory.lacks(inventory.first_absent(*first), name,
                                        cause.substr(0, cause.rfind(';')));
    }
    model.tensors.push_back(std::move(tensor));
  }
  // PyTorch writes no empty file, so with one the user says that no later rank saved anything.
  if (sorted.rbegin()->second->tensors().empty())
    return {};
  SHARDWIRE_TRY(config, model.read_config());
  if (auto sign = find_sign_of_missing_ranks(model.tensors, config))
    return inventory.lacks(inventory.first_absent(*sign->tensor->pieces.front().file),
                           sign->tensor->name, sign->cause);
  if (auto lost = find_lost_tensor(model))
    return inventory.lacks(inventory.first_absent(*sorted.rbegin()->second), *lost,
                           "config.json implies it");
  return {};
}

} // namespace shardwire
