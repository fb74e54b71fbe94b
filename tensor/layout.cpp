#include "shardwire/tensor/layout.hpp"

#include "shardwire/tensor/cast.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/layout_rules.hpp"
#include "shardwire/tensor/local_tensors.hpp"

namespace shardwire {
namespace {

expected<layout> read_layout(const std::string& text, const checkpoint& model,
                             const std::optional<head_counts>& heads) {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(text, ignored))
    return layout_from_file(text, model, heads);
  constexpr std::string_view marker = ".json:";
  if (auto at = text.rfind(marker); at != std::string::npos) {
    SHARDWIRE_TRY(sizes, mesh_shape::parse(text.substr(at + marker.size())));
    return layout_from_file(text.substr(0, at + marker.size() - 1), model, heads, sizes);
  }
  if (text.ends_with(".json") || text.find('/') != std::string::npos)
    return layout_from_file(text, model, heads);
  SHARDWIRE_TRY(result, layout_from_shorthand(text, model, heads));
  add_fsdp(model, result);
  return std::move(result);
}

} // namespace

expected<layout> layout::resolve(const std::string& shorthand_or_file, const checkpoint& model,
                                 const std::optional<head_counts>& heads) {
  const auto& text = shorthand_or_file;
  if (text.empty())
    return layout{{}, std::vector<placements>(model.tensors.size())};
  SHARDWIRE_TRY(result, read_layout(text, model, heads));
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const auto& tensor = model.tensors[i];
    if (auto fits = check_placements(tensor.shape, result.mesh, result.tensors[i]); !fits)
      return fail_tensor(errc::invalid_argument, tensor.name, "in layout {}, {}", text,
                         fits.error().cause);
  }
  if (!result.mappings.empty())
    if (auto groups = group_tensors(model, result); !groups)
      return fail_tensor(groups.error().code, groups.error().tensor, "in layout {}, {}", text,
                         groups.error().cause);
  return std::move(result);
}

const tensor_mapping& layout::mapping_of(size_t tensor) const {
  static const tensor_mapping as_it_is;
  return mappings.empty() ? as_it_is : mappings[tensor];
}

expected<void> layout::narrow(const checkpoint& model, dtype wanted) {
  SHARDWIRE_CHECK(check_narrowing(wanted));
  mappings.resize(tensors.size());
  for (size_t i = 0; i < mappings.size(); ++i)
    mappings[i].type = mappings[i].type.value_or(narrowed(model.tensors[i].type, wanted));
  return {};
}

} // namespace shardwire
