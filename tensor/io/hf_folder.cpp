#include "shardwire/tensor/io/hf_folder.hpp"

#include <algorithm>
#include <fstream>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/convert.hpp"

namespace shardwire {
namespace {

/// One file of weights.
struct hf_shard {
  std::vector<tensor_info> tensors; ///< With the dtypes that they are written in.
  std::vector<const checkpoint_tensor*> sources;
  int64_t bytes = 0;
  size_t header_bytes = 0; ///< An upper bound.
};

std::vector<hf_shard> plan_hf_shards(const checkpoint& model, const layout& where,
                                     int64_t max_bytes) {
  std::vector<hf_shard> shards(1);
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const auto& source = model.tensors[i];
    const auto& how = where.mapping_of(i);
    if (how.ignored)
      continue;
    tensor_info written{source.name, how.type.value_or(source.type), source.shape};
    auto header_bytes = dump(source.name).size() + 128 + 20 * source.shape.size();
    if (const auto& last = shards.back();
        !last.tensors.empty() && (written.bytes() > max_bytes - last.bytes ||
                                  last.header_bytes + header_bytes > max_header_size / 4))
      shards.emplace_back();
    auto& shard = shards.back();
    shard.bytes += written.bytes();
    shard.header_bytes += header_bytes;
    shard.tensors.push_back(std::move(written));
    shard.sources.push_back(&source);
  }
  return shards;
}

/// Passes tensors on a block at a time, through buffers that it reuses.
class tensor_streamer {
public:
  explicit tensor_streamer(const hf_folder_options& options) : options_(options) {}

  expected<void> stream(const checkpoint_tensor& source, dtype type, const tensor_sink& sink) {
    auto whole =
        geometry::dense(size_of(type) > size_of(source.type) ? type : source.type, source.shape);
    for (const auto& block : cut_into_blocks(whole, whole, options_.buffer_bytes / 2)) {
      box region{{}, block.to.shape};
      for (size_t i = 0; i < whole.shape.size(); ++i)
        region.offset.push_back(block.to.offset / whole.strides[i] % whole.shape[i]);
      auto elements = view_in(read_, source.type, region.shape);
      SHARDWIRE_CHECK(source.read(region, elements));
      if (type != source.type) {
        auto cast = view_in(cast_, type, region.shape);
        SHARDWIRE_CHECK(check_conversion(elements, cast));
        if (auto overflow = convert_unchecked(elements, cast))
          return unexpected{layout_overflow_error(overflow.value, source.type, type, source.name)};
        elements = cast;
      }
      SHARDWIRE_CHECK(sink(elements));
      SHARDWIRE_CHECK(options_.progress(elements.geometry.bytes()));
    }
    return {};
  }

private:
  static view view_in(std::vector<std::byte>& buffer, dtype type, const dims& shape) {
    auto dense = geometry::dense(type, shape);
    if (std::ssize(buffer) < dense.bytes()) {
      buffer = std::vector<std::byte>{}; // Growing it would hold the old and the new at once.
      buffer.resize(dense.bytes());
    }
    return {buffer.data(), dense};
  }

  const hf_folder_options& options_;
  std::vector<std::byte> read_;
  std::vector<std::byte> cast_;
};

expected<void> write_small_file(const std::filesystem::path& path, const std::string& bytes) {
  std::error_code ignored;
  std::filesystem::create_directory(path.parent_path(), ignored);
  std::ofstream file{path, std::ios::binary};
  file.write(bytes.data(), std::ssize(bytes));
  file.close();
  if (!file)
    return fail(errc::io, "cannot write {}: {}; free some space, or choose another folder",
                path.string(), errno_text(errno));
  return {};
}

} // namespace

expected<void> check_hf_layout(const checkpoint& model, const layout& where) {
  if (where.mesh.ranks() > 1)
    return fail(errc::invalid_argument,
                "a Hugging Face folder holds whole tensors, and {} has {} ranks; leave out --to, "
                "or leave out --format to get rank files",
                to_string(where.mesh), where.mesh.ranks());
  auto refuse = [](const std::string& name) {
    return fail_tensor(errc::invalid_argument, name,
                       "a Hugging Face folder keeps the model's own names and shapes; give --to "
                       R"(only rules with "dtype" or "ignore", or leave it out)");
  };
  for (size_t i = 0; i < model.tensors.size(); ++i)
    if (const auto& how = where.mapping_of(i);
        !how.ignored && (!how.into.empty() || !how.transpose.empty() || how.stack_number))
      return refuse(model.tensors[i].name);
  if (!where.ties.empty())
    return refuse(where.ties.front().name);
  return {};
}

expected<std::vector<std::filesystem::path>> write_hf_folder(const std::filesystem::path& folder,
                                                             const checkpoint& model,
                                                             const layout& where,
                                                             const model_files& files,
                                                             const hf_folder_options& options) {
  for (const auto& [name, bytes] : files) {
    SHARDWIRE_CHECK(bytes);
    SHARDWIRE_CHECK(write_small_file(folder / name, *bytes));
  }
  // PEFT reads one file, and no index.
  bool is_adapter = files.contains("adapter_config.json") && !files.contains("config.json");
  auto shards = plan_hf_shards(model, where, is_adapter ? INT64_MAX / 2 : options.max_shard_bytes);
  json index{{"weight_map", json::object()}};
  int64_t total = 0;
  std::vector<std::filesystem::path> paths;
  tensor_streamer streamer{options};
  for (const auto& shard : shards) {
    auto name = is_adapter           ? std::string{adapter_weights_name}
                : shards.size() == 1 ? "model.safetensors"
                                     : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                   paths.size() + 1, shards.size());
    tensor_source source = [&](size_t i, const tensor_sink& sink) {
      return streamer.stream(*shard.sources[i], shard.tensors[i].type, sink);
    };
    SHARDWIRE_CHECK(write_safetensors(paths.emplace_back(folder / name), shard.tensors, source,
                                      {{"format", "pt"}}));
    for (const auto& tensor : shard.tensors)
      index["weight_map"][tensor.name] = name;
    total += shard.bytes;
  }
  if (is_adapter)
    return paths;
  index["metadata"]["total_size"] = total;
  SHARDWIRE_CHECK(
      write_small_file(folder / "model.safetensors.index.json",
                       index.dump(2, ' ', false, json::error_handler_t::replace) + "\n"));
  return paths;
}

} // namespace shardwire
