#include "shardwire/tensor/layout/layout.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/layout/layout_rules.hpp"
#include "shardwire/tensor/local_tensors.hpp"
#include "shardwire/tensor/quantised/quantised_layout.hpp"

namespace shardwire {
namespace {

/// A layout as the user named it.
struct layout_request {
  const std::string& text;
  const std::optional<head_counts>& heads;
  bool is_storage = false;
  std::string file; ///< Empty for a shorthand.
  mesh_shape sizes; ///< What "FILE.json:tp=8" changes.
  json document;    ///< The file is read only once, because it may be a pipe.

  expected<void> read_file() {
    constexpr std::string_view marker = ".json:";
    std::error_code ignored;
    bool exists = std::filesystem::is_regular_file(text, ignored);
    if (auto at = text.rfind(marker); !exists && at != std::string::npos) {
      SHARDWIRE_TRY(changed, mesh_shape::parse(text.substr(at + marker.size())));
      file = text.substr(0, at + marker.size() - 1);
      sizes = std::move(changed);
    } else if (exists || text.ends_with(".json") || text.find('/') != std::string::npos) {
      file = text;
    }
    if (file.empty())
      return {};
    SHARDWIRE_TRY(content, read_json_file(file, "layout"));
    document = std::move(content);
    return {};
  }

  expected<layout> apply_rules(const checkpoint& model) const {
    return file.empty() ? layout_from_shorthand(text, model, heads, is_storage)
                        : layout_from_file(file, document, model, heads, sizes);
  }

  error in_this_layout(error failure) const {
    failure.cause = fmt::format("in layout {}, {}", text, failure.cause);
    return failure;
  }
};

/// The family's rules need the shapes of the weights that `tp` cuts, and an obstacle hides them.
expected<void> check_tp_obstacles(const layout_request& request, const quantisation& found) {
  SHARDWIRE_TRY(mesh, mesh_shape::parse(to_lower(request.text)));
  for (size_t i = 0; i < mesh.names.size(); ++i)
    for (const auto& weight : found.weights)
      if (mesh.names[i] == "tp" && mesh.sizes[i] > 1 && !weight.obstacle.empty())
        return unexpected{
            request.in_this_layout({errc::invalid_argument, weight.obstacle, {}, weight.name})};
  return {};
}

expected<layout> apply_to_quantised(const layout_request& request, const checkpoint& model,
                                    const quantisation& found) {
  std::optional<layout_file> file;
  if (request.file.empty()) {
    SHARDWIRE_CHECK(check_tp_obstacles(request, found));
  } else if (auto parsed = layout_file::parse(request.document)) {
    file = std::move(*parsed);
  } else {
    return request.apply_rules(model); // This reports what is wrong with the file.
  }
  quantised_layout rules{model, found, file ? &*file : nullptr};
  SHARDWIRE_TRY(stated, request.apply_rules(rules.visible()).map_error([&](error failure) {
    return rules.explain(std::move(failure));
  }));
  return rules.translate(stated, request.is_storage && !file).map_error([&](error failure) {
    return request.in_this_layout(std::move(failure));
  });
}

expected<layout> checked(const layout_request& request, const checkpoint& model,
                         expected<layout> applied) {
  SHARDWIRE_TRY(result, std::move(applied));
  if (request.file.empty())
    add_fsdp(model, result);
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const auto& tensor = model.tensors[i];
    if (auto fits = check_placements(tensor.shape, result.mesh, result.tensors[i]); !fits)
      return unexpected{
          request.in_this_layout({errc::invalid_argument, fits.error().cause, {}, tensor.name})};
  }
  if (!result.mappings.empty())
    if (auto groups = group_tensors(model, result); !groups)
      return unexpected{request.in_this_layout(groups.error())};
  return std::move(result);
}

expected<layout> resolve_request(layout_request request, const checkpoint& model) {
  if (request.text.empty())
    return layout{{}, std::vector<placements>(model.tensors.size())};
  SHARDWIRE_CHECK(request.read_file());
  auto found = quantisation::of(model);
  if (found.empty())
    return checked(request, model, request.apply_rules(model));
  auto result = checked(request, model, apply_to_quantised(request, model, found));
  if (!result && request.is_storage)
    if (auto as_stated = checked(request, model, request.apply_rules(model)))
      return as_stated;
  return result;
}

} // namespace

expected<layout> layout::resolve(const std::string& shorthand_or_file, const checkpoint& model,
                                 const std::optional<head_counts>& heads) {
  return resolve_request({shorthand_or_file, heads}, model);
}

expected<layout> layout::resolve_storage(const std::string& shorthand_or_file,
                                         const checkpoint& model,
                                         const std::optional<head_counts>& heads) {
  return resolve_request({shorthand_or_file, heads, true}, model);
}

const tensor_mapping& layout::mapping_of(size_t tensor) const {
  static const tensor_mapping as_it_is;
  return mappings.empty() ? as_it_is : mappings[tensor];
}

expected<void> layout::narrow(const checkpoint& model, dtype wanted) {
  SHARDWIRE_CHECK(check_narrowing(wanted));
  mappings.resize(tensors.size());
  auto is_scale = find_scales(model);
  for (size_t i = 0; i < mappings.size(); ++i) {
    auto type = model.tensors[i].type;
    mappings[i].type = mappings[i].type.value_or(is_scale[i] ? type : narrowed(type, wanted));
  }
  return {};
}

} // namespace shardwire
