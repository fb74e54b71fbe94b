#include "shardwire/tensor/io/rank_folder.hpp"

#include <algorithm>
#include <set>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/io/rank_metadata.hpp"
#include "shardwire/tensor/io/stored_pieces.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire {
namespace {

struct rank_file {
  std::shared_ptr<const safetensors_file> file;
  rank_metadata metadata;

  std::string path() const { return file->path().string(); }
  std::string identity() const { return to_string(metadata.mesh) + " " + metadata.set; }
};

/// The set that most files belong to is taken for the right one.
expected<void> check_one_set(const std::vector<rank_file>& ranks) {
  std::map<std::string, int> votes;
  for (const auto& one : ranks)
    ++votes[one.identity()];
  const auto& usual = *std::max_element(ranks.begin(), ranks.end(), [&](auto& a, auto& b) {
    return votes[a.identity()] < votes[b.identity()];
  });
  for (const auto& one : ranks) {
    if (one.identity() == usual.identity())
      continue;
    auto [own, others] = std::pair{to_string(one.metadata.mesh), to_string(usual.metadata.mesh)};
    return fail(errc::invalid_argument,
                "{} does not belong with {}: {}; keep only the files that one run wrote",
                one.path(), usual.path(),
                own == others ? "it is of another checkpoint, layout or dtype"
                              : fmt::format("its mesh is {}, and not {}", own, others));
  }
  return {};
}

/// For files of one set, sorted by rank.
expected<void> check_each_rank_once(const std::vector<rank_file>& ranks) {
  for (size_t i = 1; i < ranks.size(); ++i)
    if (ranks[i].metadata.rank == ranks[i - 1].metadata.rank)
      return fail(errc::invalid_argument,
                  "{} and {} both hold rank {}; keep exactly one file of each rank",
                  ranks[i - 1].path(), ranks[i].path(), ranks[i].metadata.rank);
  const auto& mesh = ranks.front().metadata.mesh;
  auto missing = mesh.ranks() - std::ssize(ranks);
  if (missing == 0)
    return {};
  constexpr int64_t most_named = 8;
  std::string names;
  auto present = ranks.begin();
  for (int64_t rank = 0, named = 0; named < std::min(missing, most_named); ++rank) {
    if (present != ranks.end() && present->metadata.rank == rank)
      ++present;
    else
      names += fmt::format("{}rank-{}.safetensors", named++ > 0 ? ", " : "", rank);
  }
  return fail(errc::invalid_argument, "{} lacks {}{} of mesh {}; add the files of all {} ranks",
              ranks.front().file->path().parent_path().string(), names,
              missing > most_named ? fmt::format(" and {} more", missing - most_named) : "",
              to_string(mesh), mesh.ranks());
}

/// A file that is named alone serves as a model if it holds all of it, as one of `dp` does.
expected<void> check_holds_everything(const rank_file& only) {
  const auto& metadata = only.metadata;
  std::set<std::string_view> names;
  for (const auto& shard : metadata.shards) {
    names.insert(shard.name);
    auto missing = element_count(shard.shape);
    for (const auto& piece : shard.pieces)
      missing -= std::min(missing, piece.region.elements());
    if (missing > 0)
      return fail_tensor(errc::invalid_argument, shard.name,
                         "{} has only one rank's shard of it; name the folder with all rank files",
                         only.path());
  }
  // With no count, only the mesh can tell that other ranks have other experts.
  const auto& [dimensions, sizes] = metadata.mesh;
  auto experts = std::find(dimensions.begin(), dimensions.end(), "ep");
  if (metadata.set.empty() ? experts != dimensions.end() && sizes[experts - dimensions.begin()] > 1
                           : std::ssize(names) < metadata.model_tensors)
    return fail(errc::invalid_argument,
                "{} has only one rank's shard of the model; name the folder with all rank files",
                only.path());
  return {};
}

/// Files with no set do not mark a tied name. But they list their tensors by name, except that a
/// tied one follows its original. This gives each such name its own shard, and notes its original.
void find_unmarked_ties(rank_file& rank, std::map<std::string, std::string>& ties) {
  const auto& stored = rank.file->tensors();
  auto& shards = rank.metadata.shards;
  for (size_t i = 1, original = 0; i < shards.size(); ++i) {
    auto& shard = shards[i];
    const auto& before = shards[original];
    const auto& name = stored[shard.holder].name;
    auto next = shard.holder + 1;
    bool is_out_of_order =
        name < stored[before.holder].name ||
        (next < stored.size() && stored[before.holder].name < stored[next].name &&
         stored[next].name < name);
    if (shard.holder == before.holder || shard.pieces.empty() || shard.type != before.type ||
        shard.shape != before.shape ||
        !(shard.name == before.name || (shard.name == name && is_out_of_order))) {
      original = i;
      continue;
    }
    shard.name = name;
    ties[name] = before.name;
  }
}

/// Those files do not say whether the model had the tied name either. One whose configuration ties
/// its embeddings is saved without.
expected<void> drop_unmarked_ties(std::vector<rank_file>& ranks, const checkpoint& model) {
  std::map<std::string, std::string> ties;
  for (auto& one : ranks)
    find_unmarked_ties(one, ties);
  if (ties.empty())
    return {};
  SHARDWIRE_TRY(config, model.read_config());
  if (member(config, "tie_word_embeddings") != true &&
      member(member(config, "text_config"), "tie_word_embeddings") != true)
    return {};
  for (auto& one : ranks)
    for (auto& shard : one.metadata.shards)
      if (auto tie = ties.find(shard.name);
          tie != ties.end() && shard.name.ends_with("lm_head.weight"))
        shard.name = tie->second;
  return {};
}

expected<std::vector<checkpoint_tensor>> gather_shards(std::vector<rank_file>& ranks) {
  std::map<std::string, std::pair<checkpoint_tensor, const rank_file*>> found;
  for (auto& rank : ranks)
    for (auto& shard : std::exchange(rank.metadata.shards, {})) {
      auto [entry, is_new] = found.try_emplace(shard.name);
      auto& [tensor, first] = entry->second;
      if (is_new)
        entry->second = {checkpoint_tensor{shard}, &rank};
      SHARDWIRE_CHECK(check_tensor_count(found.size()));
      if (shard.type != tensor.type || shard.shape != tensor.shape)
        return fail_tensor(
            errc::invalid_argument, shard.name,
            "{} has it as {} {}, but {} as {} {}; keep only the files that one run wrote",
            rank.path(), to_string(shard.type), to_string(shard.shape), first->path(),
            to_string(tensor.type), to_string(tensor.shape));
      std::move(shard.pieces.begin(), shard.pieces.end(), std::back_inserter(tensor.pieces));
    }
  std::vector<checkpoint_tensor> result;
  result.reserve(found.size());
  for (auto& [name, entry] : found)
    result.push_back(std::move(entry.first));
  return result;
}

} // namespace

bool is_rank_file(const safetensors_file& file) {
  return file.metadata().contains(rank_metadata_key);
}

expected<void> join_rank_files(const opened_files& files, const rank_file_options& options,
                               checkpoint& model) {
  std::vector<rank_file> ranks;
  for (const auto& file : files) {
    SHARDWIRE_TRY(metadata, read_rank_metadata(file));
    ranks.push_back({file, std::move(metadata)});
  }
  std::stable_sort(ranks.begin(), ranks.end(),
                   [](auto& a, auto& b) { return a.metadata.rank < b.metadata.rank; });
  SHARDWIRE_CHECK(check_one_set(ranks));
  SHARDWIRE_CHECK(options.is_folder || ranks.size() > 1 ? check_each_rank_once(ranks)
                                                        : check_holds_everything(ranks.front()));
  const auto& first = ranks.front();
  if (first.metadata.set.empty())
    SHARDWIRE_CHECK(drop_unmarked_ties(ranks, model));
  SHARDWIRE_TRY(tensors, gather_shards(ranks));
  if (!first.metadata.set.empty() && std::ssize(tensors) != first.metadata.model_tensors)
    return fail(errc::invalid_argument,
                "{} describes a model of {} tensors, but its set holds {}; use the files as they "
                "were written",
                first.path(), first.metadata.model_tensors, tensors.size());
  replica_handler on_replica = [&](const auto& name, const auto& kept, const auto& replica) {
    auto* check = options.samples_replicas ? check_same_samples : check_same_bytes;
    return options.has_data ? check(name, kept, replica) : expected<void>{};
  };
  for (auto& tensor : tensors)
    SHARDWIRE_CHECK(tile_pieces(tensor, on_replica));
  model.tensors = std::move(tensors);
  model.embedded_files = first.metadata.files;
  for (const auto& one : ranks)
    model.rank_files.push_back(one.file);
  return {};
}

} // namespace shardwire
