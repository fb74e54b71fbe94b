#include "shardwire/tensor/layout.hpp"

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/layout_rules.hpp"

namespace shardwire {

expected<layout> layout::resolve(const std::string& shorthand_or_file, const checkpoint& model) {
  const auto& text = shorthand_or_file;
  if (text.empty())
    return layout{{}, std::vector<placements>(model.tensors.size())};
  std::error_code ignored;
  bool is_file = text.ends_with(".json") || text.find('/') != std::string::npos ||
                 std::filesystem::is_regular_file(text, ignored);
  SHARDWIRE_TRY(result,
                is_file ? layout_from_file(text, model) : layout_from_shorthand(text, model));
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const auto& tensor = model.tensors[i];
    if (auto fits = check_placements(tensor.shape, result.mesh, result.tensors[i]); !fits)
      return fail_tensor(errc::invalid_argument, tensor.name, "in layout {}, {}", text,
                         fits.error().cause);
  }
  return std::move(result);
}

} // namespace shardwire
