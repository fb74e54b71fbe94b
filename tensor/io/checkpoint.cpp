#include "shardwire/tensor/io/checkpoint.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/io/config_json.hpp"
#include "shardwire/tensor/io/model_files.hpp"
#include "shardwire/tensor/io/rank_folder.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire {
namespace {

namespace fs = std::filesystem;

/// The files of a model and, if it has an index, the file of each tensor.
struct file_list {
  std::set<fs::path> files;
  std::optional<std::map<std::string, fs::path>> homes;

  /// A file that a later save reused may hold tensors that the index no longer lists.
  bool counts(const std::string& tensor, const fs::path& file) const {
    if (!homes)
      return true;
    auto home = homes->find(tensor);
    return home != homes->end() && home->second == file;
  }
};

expected<file_list> read_index(const fs::path& index_file) {
  SHARDWIRE_TRY(index, read_json_file(index_file, "index"));
  const auto& weight_map = member(index, "weight_map");
  if (!weight_map.is_object())
    return fail(errc::invalid_argument, "index {} has no \"weight_map\"; download it again",
                index_file.string());
  SHARDWIRE_CHECK(check_tensor_count(weight_map.size()));
  file_list result;
  auto& homes = result.homes.emplace();
  for (const auto& [name, entry] : weight_map.items()) {
    // Only the name is checked: Hugging Face's cache is made of links that leave the folder.
    auto file = fs::path{entry.is_string() ? entry.get<std::string>() : ""}.lexically_normal();
    if (file.empty() || file.is_absolute() || *file.begin() == "..")
      return fail_tensor(errc::invalid_argument, name,
                         "index {} puts it in {}; name a file inside the model's folder",
                         index_file.string(), excerpt(entry));
    homes[name] = *result.files.insert(index_file.parent_path() / file).first;
  }
  return result;
}

/// Whoever copies a model's JSON files to its rank files, or to one whole file, copies its index
/// too.
bool is_index_of_absent_files(const fs::path& index) {
  auto list = read_index(index);
  return list && std::none_of(list->files.begin(), list->files.end(), [](const auto& file) {
           std::error_code ignored;
           return fs::exists(fs::symlink_status(file, ignored));
         });
}

expected<file_list> list_folder(const fs::path& folder) {
  std::set<fs::path> indexes;
  std::set<fs::path> weights;
  std::error_code problem;
  for (fs::directory_iterator entry{folder, problem}, end; !problem && entry != end;
       entry.increment(problem)) {
    auto name = entry->path().filename().string();
    if (name.starts_with('.')) // Such as the "._" files that macOS leaves in archives.
      continue;
    if (name.ends_with(".safetensors.index.json"))
      indexes.insert(entry->path());
    else if (name.ends_with(".safetensors"))
      weights.insert(entry->path());
  }
  if (problem)
    return fail(errc::invalid_argument, "cannot list {}: {}; check its permissions",
                folder.string(), problem.message());
  bool has_subfolder = weights.empty() && folder.filename() != dcp_subfolder &&
                       fs::is_directory(folder / dcp_subfolder, problem);
  if (has_subfolder || std::any_of(weights.begin(), weights.end(), [](const auto& file) {
        return matches_any({"rank-*", "shard-*", "model.safetensors"}, file.filename().string());
      }))
    std::erase_if(indexes, is_index_of_absent_files);
  if (auto usual = folder / "model.safetensors.index.json"; indexes.contains(usual))
    return read_index(usual);
  if (auto usual = folder / "model.safetensors"; weights.contains(usual))
    return file_list{{usual}};
  if (indexes.size() > 1)
    return fail(errc::invalid_argument, "{} has {} index files; name the one that you mean",
                folder.string(), indexes.size());
  if (indexes.size() == 1)
    return read_index(*indexes.begin());
  if (has_subfolder)
    return list_folder(folder / dcp_subfolder);
  if (weights.empty())
    return fail(
        errc::invalid_argument,
        "{} has no .safetensors file; name a model folder, or convert the model to safetensors",
        folder.string());
  return file_list{weights};
}

/// With no index, "model-00001-of-00003.safetensors" is the only sign that a part is missing.
expected<void> check_numbered_parts(const file_list& list) {
  for (const auto& file : list.files) {
    auto stem = file.stem().string();
    auto marker = stem.rfind("-of-");
    auto parts =
        marker == std::string::npos ? std::nullopt : parse_integer(stem.substr(marker + 4));
    if (parts && *parts > std::ssize(list.files))
      return fail(errc::invalid_argument,
                  "{} is one of {} parts, but its folder has only {}; download the missing ones",
                  file.string(), *parts, list.files.size());
  }
  return {};
}

expected<std::vector<checkpoint_tensor>> join_whole_tensors(const opened_files& files,
                                                            const file_list& list) {
  std::map<std::string, checkpoint_tensor> found;
  for (const auto& file : files) {
    SHARDWIRE_CHECK(check_tensor_count(found.size() + file->tensors().size()));
    for (const auto& tensor : file->tensors()) {
      if (!list.counts(tensor.name, file->path()))
        continue;
      stored_piece whole{box::whole(tensor.shape), file, tensor.position.begin,
                         geometry::dense(tensor.type, tensor.shape)};
      auto [entry, added] = found.emplace(tensor.name, checkpoint_tensor{tensor, {whole}});
      if (!added)
        return fail_tensor(errc::invalid_argument, tensor.name,
                           "it is in both {} and {}; name one file, or add an index",
                           entry->second.pieces.front().file->path().string(),
                           file->path().string());
    }
  }
  if (list.homes)
    for (const auto& [name, home] : *list.homes)
      if (!found.contains(name))
        return fail_tensor(errc::invalid_argument, name,
                           "the index puts it in {}, which does not have it; download both again",
                           home.string());
  std::vector<checkpoint_tensor> result;
  result.reserve(found.size());
  for (auto& [name, tensor] : found)
    result.push_back(std::move(tensor));
  return result;
}

/// Where the files beside the weights lie.
checkpoint surroundings_of(const fs::path& folder) {
  checkpoint result;
  result.folders = {folder};
  std::error_code ignored;
  if (auto real = fs::canonical(folder, ignored); real.filename() == dcp_subfolder)
    result.folders.push_back(real.parent_path());
  for (const auto& one : result.folders)
    if (!result.config_file && fs::exists(fs::symlink_status(one / "config.json", ignored)))
      result.config_file = one / "config.json";
  return result;
}

expected<checkpoint> open_model(const fs::path& path, bool has_data,
                                bool samples_replicas = false) {
  std::error_code ignored;
  bool is_folder = fs::is_directory(path, ignored);
  SHARDWIRE_TRY(list, is_folder                                ? list_folder(path)
                      : path.string().ends_with(".index.json") ? read_index(path)
                                                               : file_list{{path}});
  opened_files files;
  for (const auto& one : list.files) {
    SHARDWIRE_TRY(file,
                  has_data ? safetensors_file::open(one) : safetensors_file::open_header(one));
    files.push_back(std::make_shared<const safetensors_file>(std::move(file)));
  }
  // Links are not followed: in Hugging Face's cache each file links to a folder of unnamed blobs.
  bool is_all_of_folder = is_folder && !list.homes;
  auto folder = is_all_of_folder ? list.files.begin()->parent_path()
                : is_folder      ? path
                                 : path.parent_path();
  auto model = surroundings_of(folder.empty() ? "." : folder);
  rank_file_options options{is_all_of_folder, has_data, samples_replicas};
  if (std::any_of(files.begin(), files.end(), [](auto& one) { return is_rank_file(*one); })) {
    SHARDWIRE_CHECK(join_rank_files(files, options, model));
  } else if (std::any_of(files.begin(), files.end(),
                         [](auto& one) { return is_dcp_shard(*one); })) {
    SHARDWIRE_CHECK(join_dcp_shards(files, options, model));
  } else {
    if (is_all_of_folder)
      SHARDWIRE_CHECK(check_numbered_parts(list));
    SHARDWIRE_TRY(whole, join_whole_tensors(files, list));
    model.tensors = std::move(whole);
  }
  return model;
}

} // namespace

expected<void> checkpoint_tensor::read(const box& region, const view& target) const {
  auto relative = [](dims index, const dims& origin) {
    std::transform(index.begin(), index.end(), origin.begin(), index.begin(), std::minus{});
    return index;
  };
  if (!region.fits(shape))
    return fail_tensor(errc::invalid_argument, name, "shape {} has no box {}; read one inside it",
                       to_string(shape), to_string(region));
  if (compute)
    return compute(region, target);
  for (const auto& piece : pieces) {
    if (!overlap(piece.region, region))
      continue;
    auto [first, size] = intersect(piece.region, region);
    SHARDWIRE_TRY(from, piece.within.block(relative(first, piece.region.offset), size));
    SHARDWIRE_TRY(to, target.block(relative(first, region.offset), size));
    SHARDWIRE_CHECK(piece.file->read(piece.position, from, to));
  }
  return {};
}

expected<void> checkpoint_tensor::load(const shard& held, const view& target) const {
  for (const auto& part : held.parts) {
    SHARDWIRE_TRY(local, target.block(part.local_offset, part.global.shape));
    SHARDWIRE_CHECK(read(part.global, local));
  }
  return {};
}

expected<json> checkpoint::read_config() const {
  if (config_text)
    return parse_config(*config_text, "config.json");
  if (config_file)
    return read_config_file(*config_file);
  if (!embedded_files.contains("config.json"))
    return json{};
  SHARDWIRE_TRY(bytes, read_embedded_file(*this, "config.json"));
  return parse_config(bytes, "config.json in " + rank_files.front()->path().string());
}

expected<checkpoint> checkpoint::open(const fs::path& path) {
  return open_model(path, true);
}

expected<checkpoint> checkpoint::open_sampling(const fs::path& path) {
  return open_model(path, true, true);
}

expected<checkpoint> checkpoint::open_headers(const fs::path& path) {
  return open_model(path, false);
}

} // namespace shardwire
