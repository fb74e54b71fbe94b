#include "shardwire/tensor/io/rank_metadata.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/io/model_files.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire {
namespace {

constexpr int rank_metadata_version = 1;

json describe_shard(const tensor_info& tensor, const shard& held) {
  auto boxes = json::array();
  for (const auto& part : held.parts)
    boxes.push_back({{"offset", part.global.offset},
                     {"shape", part.global.shape},
                     {"local_offset", part.local_offset}});
  return {{"global_shape", tensor.shape}, {"boxes", std::move(boxes)}};
}

bool has_tensor(const checkpoint& model, const std::string& name) {
  auto found = std::partition_point(model.tensors.begin(), model.tensors.end(),
                                    [&](const auto& one) { return one.name < name; });
  return found != model.tensors.end() && found->name == name;
}

/// `name` is the tensor's own, or one that is tied to it.
json describe_local(const checkpoint& model, const tensor_group& group, const local_tensor& own,
                    const std::string& name) {
  // A tied name that the model lacks is described as one more replica, and so is not read back.
  bool is_twin = name != own.name && has_tensor(model, name);
  auto name_in_model = [&](size_t tensor) { return is_twin ? name : model.tensors[tensor].name; };
  if (const auto& only = own.members.front();
      group.members.size() == 1 && only.within == own.memory) {
    auto result = describe_shard(model.tensors[only.tensor], only.part);
    if (name_in_model(only.tensor) != name)
      result["name"] = name_in_model(only.tensor);
    return result;
  }
  json result{{"whole", own.members.size() == group.members.size()}};
  for (const auto& [tensor, part, within] : own.members) {
    auto& source = result["sources"].emplace_back(describe_shard(model.tensors[tensor], part));
    source["name"] = name_in_model(tensor);
    source["view"] = {
        {"shape", within.shape}, {"strides", within.strides}, {"offset", within.offset}};
    if (part.shape != model.tensors[tensor].shape)
      result["whole"] = false;
  }
  return result;
}

bool is_count(const json& value) {
  return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX / 2;
}

unexpected bad_member(const json& object, const std::string& key) {
  return fail(errc::invalid_argument, "\"{}\" is {}", key, excerpt(member(object, key)));
}

expected<int64_t> count_in(const json& object, const std::string& key) {
  if (!is_count(member(object, key)))
    return bad_member(object, key);
  return object[key].get<int64_t>();
}

expected<dims> counts_in(const json& object, const std::string& key) {
  const auto& list = member(object, key);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count))
    return bad_member(object, key);
  return list.get<dims>();
}

expected<std::string> text_in(const json& object, const std::string& key, std::string absent = {}) {
  const auto& value = member(object, key);
  if (!value.is_string() && !value.is_null())
    return bad_member(object, key);
  return value.is_null() ? std::move(absent) : value.get<std::string>();
}

expected<geometry> read_view(const json& source, const stored_tensor& stored) {
  const auto& described = member(source, "view");
  SHARDWIRE_TRY(shape, counts_in(described, "shape"));
  SHARDWIRE_TRY(strides, counts_in(described, "strides"));
  SHARDWIRE_TRY(offset, count_in(described, "offset"));
  geometry result{stored.type, std::move(shape), std::move(strides), offset};
  auto hull = result.hull();
  if (!hull || hull->end > stored.bytes() || result.may_overlap_itself())
    return bad_member(source, "view");
  return result;
}

/// The boxes of `source` lie in `local`.
expected<stored_shard> read_shard(const std::shared_ptr<const safetensors_file>& file,
                                  size_t holder, const json& source, const geometry& local) {
  const auto& stored = file->tensors()[holder];
  SHARDWIRE_TRY(name, text_in(source, "name", stored.name));
  SHARDWIRE_CHECK(check_name(name));
  SHARDWIRE_TRY(whole, counts_in(source, "global_shape"));
  if (!byte_count(stored.type, whole) || whole.size() != local.shape.size())
    return bad_member(source, "global_shape");
  if (!member(source, "boxes").is_array())
    return bad_member(source, "boxes");
  stored_shard result{{std::move(name), stored.type, std::move(whole)}, holder};
  for (const auto& one : source["boxes"]) {
    SHARDWIRE_TRY(offset, counts_in(one, "offset"));
    SHARDWIRE_TRY(shape, counts_in(one, "shape"));
    SHARDWIRE_TRY(local_offset, counts_in(one, "local_offset"));
    box region{std::move(offset), std::move(shape)};
    auto within = local.block(local_offset, region.shape);
    if (!within || !region.fits(result.shape))
      return fail(errc::invalid_argument, "the box {} does not fit", excerpt(one));
    result.pieces.push_back({std::move(region), file, stored.position.begin, std::move(*within)});
  }
  return result;
}

expected<void> read_shards(const std::shared_ptr<const safetensors_file>& file, size_t holder,
                           const json& entry, std::vector<stored_shard>& shards) {
  const auto& stored = file->tensors()[holder];
  if (!entry.is_object())
    return fail(errc::invalid_argument, "it is not described");
  if (!entry.contains("sources")) {
    SHARDWIRE_TRY(only,
                  read_shard(file, holder, entry, geometry::dense(stored.type, stored.shape)));
    shards.push_back(std::move(only));
    return {};
  }
  if (!entry["sources"].is_array())
    return bad_member(entry, "sources");
  for (const auto& source : entry["sources"]) {
    SHARDWIRE_TRY(local, read_view(source, stored));
    SHARDWIRE_TRY(one, read_shard(file, holder, source, local));
    shards.push_back(std::move(one));
  }
  return {};
}

expected<rank_header> read_rank_header(const json& document) {
  SHARDWIRE_TRY(set, text_in(document, "set"));
  SHARDWIRE_TRY(mesh_text, text_in(document, "mesh"));
  auto mesh = mesh_text.empty() ? mesh_shape{} : mesh_shape::parse(mesh_text);
  if (!mesh)
    return bad_member(document, "mesh");
  SHARDWIRE_TRY(rank, count_in(document, "rank"));
  if (rank >= mesh->ranks())
    return bad_member(document, "rank");
  rank_header result{set, std::move(*mesh), rank};
  if (set.empty())
    return result;
  SHARDWIRE_TRY(model_tensors, count_in(document, "model_tensors"));
  result.model_tensors = model_tensors;
  const auto& files = member(document, "files");
  if (!files.is_object())
    return bad_member(document, "files");
  for (const auto& [name, size] : files.items()) {
    if (!is_safe_file_name(name) || !is_count(size))
      return fail(errc::invalid_argument, "a model's folder cannot have a file {} of {} bytes",
                  excerpt(name), excerpt(size));
    result.files[name] = size.get<int64_t>();
  }
  return result;
}

expected<rank_metadata> read_rank_document(const std::shared_ptr<const safetensors_file>& file,
                                           const json& document) {
  if (member(document, "version") != rank_metadata_version)
    return bad_member(document, "version");
  SHARDWIRE_TRY(header, read_rank_header(document));
  rank_metadata result{std::move(header)};
  const auto& entries = member(document, "tensors");
  for (size_t i = 0; i < file->tensors().size(); ++i) {
    const auto& name = file->tensors()[i].name;
    if (auto read = read_shards(file, i, member(entries, name), result.shards); !read)
      return fail_tensor(errc::invalid_argument, name, "{}", read.error().cause);
  }
  if (entries.size() != file->tensors().size())
    return fail(errc::invalid_argument, "it describes {} tensors, and the file has {}",
                entries.size(), file->tensors().size());
  return result;
}

} // namespace

expected<rank_metadata> read_rank_metadata(const std::shared_ptr<const safetensors_file>& file) {
  auto text = file->metadata().find(rank_metadata_key);
  if (text == file->metadata().end())
    return fail(errc::invalid_argument,
                "{} lies among rank files, but `shardwire reshard` did not write it; move it away",
                file->path().string());
  auto document = parse_json(text->second);
  if (document)
    if (auto version = count_in(*document, "version"); version && *version > rank_metadata_version)
      return fail(errc::invalid_argument, "{} has rank metadata of version {}; upgrade Shardwire",
                  file->path().string(), *version);
  auto result = document.and_then([&](const json& read) { return read_rank_document(file, read); });
  if (!result)
    return fail_tensor(errc::invalid_argument, result.error().tensor,
                       "{} has damaged rank metadata: {}; use the file as it was written",
                       file->path().string(), result.error().cause);
  return result;
}

std::string describe_rank_tensors(const checkpoint& model, std::span<const tensor_group> groups,
                                  std::span<const local_tensor> tensors) {
  std::string text;
  auto group = groups.begin();
  for (const auto& one : tensors) {
    while (group->name != one.name)
      ++group;
    auto add = [&](const std::string& name) {
      text += fmt::format("{}{}:{}", text.empty() ? "" : ",", dump(name),
                          dump(describe_local(model, *group, one, name)));
    };
    add(one.name);
    std::for_each(one.tied_names.begin(), one.tied_names.end(), add);
  }
  return "{" + text + "}";
}

std::string describe_rank(const rank_header& header, const std::string& tensors) {
  auto text = dump({{"version", rank_metadata_version},
                    {"set", header.set},
                    {"mesh", to_string(header.mesh)},
                    {"rank", header.rank},
                    {"model_tensors", header.model_tensors},
                    {"files", header.files}});
  return text.insert(text.size() - 1, R"(,"tensors":)" + tensors);
}

int64_t count_stored_tensors(const checkpoint& model, std::span<const tensor_group> groups) {
  int64_t count = 0;
  for (const auto& group : groups)
    count += std::ssize(group.members) +
             std::count_if(group.tied_names.begin(), group.tied_names.end(),
                           [&](const auto& name) { return has_tensor(model, name); });
  return count;
}

} // namespace shardwire
