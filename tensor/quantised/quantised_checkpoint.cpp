#include "shardwire/tensor/quantised/quantised_checkpoint.hpp"

#include <set>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/tensor/families/model_parts.hpp"
#include "shardwire/tensor/io/model_files.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/tensor/kernels/quantise.hpp"
#include "shardwire/tensor/plan/quantised_offer.hpp"
#include "shardwire/tensor/plan/quantised_targets.hpp"
#include "shardwire/tensor/quantised/quantisation.hpp"

namespace shardwire {

namespace {

constexpr std::string_view weight_suffix = ".weight";

/// Calls `use` with the rows of a box of a matrix, a few whole blocks at a time.
template <class Use>
expected<void> read_in_bands(const checkpoint_tensor& matrix, quant_format format,
                             const box& region, const Use& use) {
  constexpr int64_t band_elements = 1 << 20;
  auto block_rows = traits_of(format).block_rows;
  auto step = std::max<int64_t>(band_elements / region.shape[1] / block_rows, 1) * block_rows;
  for (auto row = region.offset[0], end = row + region.shape[0]; row < end; row += step) {
    box band{{row, region.offset[1]}, {std::min(step, end - row), region.shape[1]}};
    SHARDWIRE_TRY(memory, view::allocate(matrix.type, band.shape));
    SHARDWIRE_CHECK(matrix.read(band, memory));
    SHARDWIRE_CHECK(use(quantise_source{{format, matrix.shape, band}, memory, matrix.name},
                        row_range{0, row, row + band.shape[0]}));
  }
  return {};
}

/// Matrices that share a scale. Their largest magnitude is found when it is first needed.
struct scale_group {
  expected<uint32_t> largest(quant_format format) {
    if (known)
      return *known;
    uint32_t found = 0;
    for (const auto& one : members)
      SHARDWIRE_CHECK(
          read_in_bands(one, format, box::whole(one.shape), [&](const auto& band, row_range rows) {
            measure_rows(band, rows, {&found, 1});
            return expected<void>{};
          }));
    return *(known = found);
  }

  std::vector<checkpoint_tensor> members;
  std::optional<uint32_t> known;
};

/// Reads one of the three tensors that store a matrix.
struct stored_reader {
  /// The whole blocks that a box of it depends on.
  box elements_for(const box& region) const {
    quantised_box all{format, matrix.shape, box::whole(matrix.shape)};
    if (part > 0)
      return all.elements_of(part == 1 ? region : box::whole({1, 1}));
    auto codes = all;
    codes.region = region;
    for (auto* numbers : {&codes.region.offset, &codes.region.shape})
      numbers->back() *= has_fp4_codes(format) ? 2 : 1;
    return all.elements_of(codes.blocks());
  }

  expected<void> operator()(const box& region, const view& target) const {
    if (region.elements() == 0)
      return {};
    return read_in_bands(
        matrix, format, elements_for(region),
        [&](const quantise_source& band, row_range rows) -> expected<void> {
          quantise_job job{band};
          if (group) {
            SHARDWIRE_TRY(largest, group->largest(format));
            job.shared = {largest};
          }
          auto forms = stored_forms(band.place);
          std::array outputs{&job.codes, &job.block_scales, &job.matrix_scales};
          for (size_t i = 0; i < forms.size(); ++i)
            if (forms[i]) {
              SHARDWIRE_TRY(made, view::allocate(forms[i]->memory.type, forms[i]->memory.shape));
              *outputs[i] = made;
            }
          SHARDWIRE_CHECK(quantise_rows(job, rows));
          auto common = intersect(forms[part]->region, region);
          return convert(outputs[part]->with(forms[part]->memory_of(common)),
                         *target.block(relative_to(common, region).offset, common.shape));
        });
  }

  checkpoint_tensor matrix;
  quant_format format{};
  size_t part = 0; ///< As in `stored_forms`.
  std::shared_ptr<scale_group> group;
};

expected<std::set<size_t>> linear_weights(const checkpoint& model, quant_format format) {
  SHARDWIRE_TRY(config, model_config::of(model, std::nullopt));
  std::set<size_t> found;
  for (const auto& [module, matches] : match_blocks(model, split_into_parts(model, config).back()))
    for (const auto& [block, tensors] = matches.front(); auto [member, index] : tensors) {
      const auto& one = model.tensors[index];
      using enum family_block::member::role;
      if ((member->what != column && member->what != row) || one.shape.size() < 2 ||
          is_bias(one.name) || !is_castable(one.type) || one.bytes() == 0)
        continue;
      if (block->is_transposed || one.shape.size() > 2 || !one.name.ends_with(weight_suffix))
        return fail_tensor(errc::invalid_argument, one.name,
                           "it is stacked or transposed, and engines cannot load such a tensor as "
                           "{}; leave out --quantize",
                           traits_of(format).name);
      if (auto group = traits_of(format).block_columns;
          format != quant_format::fp8_block && group > 0 && one.shape[1] % group != 0)
        return fail_tensor(
            errc::invalid_argument, one.name,
            "it has {} columns, and {} needs a multiple of {}; choose another format", one.shape[1],
            traits_of(format).name, group);
      found.insert(index);
    }
  if (found.empty())
    return fail(
        errc::invalid_argument,
        "the model has no linear layer that Shardwire knows by its name; leave out --quantize");
  return found;
}

json quantisation_config_for(quant_format format, const std::set<std::string>& kept_modules) {
  using enum quant_format;
  if (format == fp8_block)
    return {{"quant_method", "fp8"},
            {"fmt", "e4m3"},
            {"activation_scheme", "dynamic"},
            {"weight_block_size", {128, 128}},
            {"modules_to_not_convert", kept_modules}};
  json weights{{"num_bits", has_fp4_codes(format) ? 4 : 8},
               {"type", "float"},
               {"symmetric", true},
               {"dynamic", false},
               {"strategy", format == fp8_tensor    ? "tensor"
                            : format == fp8_channel ? "channel"
                            : format == nvfp4       ? "tensor_group"
                                                    : "group"}};
  std::string packing = "float-quantized";
  if (const auto& traits = traits_of(format); traits.block_columns > 0) {
    weights["group_size"] = traits.block_columns;
    weights["scale_dtype"] = fmt::format("torch.{}", traits_of(traits.scale_type).torch_name);
    packing = fmt::format("{}-{}quantized", traits.name, has_fp4_codes(format) ? "pack-" : "");
  }
  json group{{"targets", {"Linear"}}, {"weights", weights}, {"format", packing}};
  return {{"quant_method", "compressed-tensors"},
          {"format", packing},
          {"quantization_status", "compressed"},
          {"ignore", kept_modules},
          {"config_groups", {{"group_0", group}}}};
}

/// Added as text, since JSON that is parsed and written again loses its order and its NaNs.
expected<std::string> config_with(const checkpoint& model, const json& quantisation) {
  auto files = read_model_files(model);
  if (!files.contains("config.json"))
    return fail(errc::invalid_argument,
                "the model has no config.json, which must say how it is quantised; put it in the "
                "model's folder");
  SHARDWIRE_TRY(text, files.at("config.json"));
  auto end = text.find_last_not_of(" \t\r\n", text.rfind('}') - 1) + 1;
  return text.insert(end, fmt::format("{}\n  \"quantization_config\": {}",
                                      text[end - 1] == '{' ? "" : ",", dump(quantisation)));
}

} // namespace

expected<checkpoint> quantised_checkpoint(const checkpoint& model, quant_format format) {
  SHARDWIRE_TRY(config, model.read_config());
  if (!quantisation::of(model).empty() || !member(config, "quantization_config").is_null())
    return fail(errc::invalid_argument, "the model is quantised already; leave out --quantize");
  SHARDWIRE_TRY(chosen, linear_weights(model, format));
  quantised_targets names{
      std::span<const std::shared_ptr<const catalog>>{}, {{"*", format}}, usual_fused_layers()};
  std::map<std::string, std::shared_ptr<scale_group>> groups; // By their first names.
  std::set<std::string> kept_modules{"lm_head"};
  auto made = model;
  made.tensors.clear();
  for (size_t index = 0; index < model.tensors.size(); ++index) {
    const auto& one = model.tensors[index];
    if (!chosen.contains(index)) {
      made.tensors.push_back(one);
      if (one.shape.size() == 2 && one.name.ends_with(weight_suffix))
        kept_modules.insert(one.name.substr(0, one.name.size() - weight_suffix.size()));
      continue;
    }
    stored_reader reader{one, format};
    if (!traits_of(format).matrix_suffix.empty()) {
      reader.group =
          groups.try_emplace(names.group_of(one.name).front(), std::make_shared<scale_group>())
              .first->second;
      reader.group->members.push_back(one);
    }
    SHARDWIRE_TRY(stored, stored_tensors(one.name, one.shape, format));
    for (auto& info : stored) {
      made.tensors.push_back({std::move(info), {}, reader});
      reader.part += reader.part == 0 && traits_of(format).block_suffix.empty() ? 2 : 1;
    }
  }
  std::ranges::sort(made.tensors, {}, &checkpoint_tensor::name);
  SHARDWIRE_TRY(text, config_with(model, quantisation_config_for(format, kept_modules)));
  made.config_text = std::move(text);
  return made;
}

} // namespace shardwire
