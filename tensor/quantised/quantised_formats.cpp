#include "shardwire/tensor/quantised/quantised_formats.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/quantised/quantisation_config.hpp"

namespace shardwire {
namespace {

int64_t blocks_in(int64_t length, int64_t block) {
  return (length + block - 1) / block;
}

/// Values of `bits` bits in words of `word` bits. At 3 bits, 32 values fill three 32-bit words.
stored_axis packed_axis(int64_t along, int64_t bits, int64_t word) {
  auto common = std::gcd(bits, word);
  return {stored_axis::kind::packed, along, word / common, bits / common};
}

stored_axis block_axis(int64_t along, int64_t block) {
  return {stored_axis::kind::blocks, along, block};
}

/// The block that `count` scales of `length` values imply. It divides the length, or it is a power
/// of two and the last block is short. There is no answer if both could be so.
std::optional<stored_axis> implied_axis(int64_t along, int64_t length, int64_t count) {
  if (count == 1 && length > 1)
    return stored_axis{stored_axis::kind::single, along};
  auto least = blocks_in(length, count);
  auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(least)));
  bool divides = length % count == 0;
  bool is_power = blocks_in(length, power) == count;
  if (divides && is_power ? least != power : !divides && !is_power)
    return std::nullopt;
  return block_axis(along, divides ? least : power);
}

/// Describes one weight.
class format_reader {
public:
  format_reader(const checkpoint& model, const quantisation_config& config,
                quantised_weight& weight)
      : model_(model),
        config_(config),
        weight_(weight),
        codes_(weight.parts.front()),
        scale_(weight.find(quantised_role::scale)),
        blocks_(config.blocks) {}

  expected<void> describe() {
    constexpr int64_t most_elements = int64_t{1} << 48; // Keeps counts of bits from overflowing.
    for (const auto& part : weight_.parts)
      if (auto count = element_count(part.shape); count == 0 || count > most_elements)
        return misfit(part);
    SHARDWIRE_CHECK(describe_codes());
    for (auto& part : std::span{weight_.parts}.subspan(1))
      SHARDWIRE_CHECK(describe_part(part));
    weight_.has_activation_order =
        weight_.find(quantised_role::group_index) != nullptr && config_.has_activation_order;
    // GPT-2 keeps [in, out]. AWQ and GPTQ store such layers just as they store linear ones.
    if (is_named("qweight") && config_.model_type == "gpt2" && !weight_.stem.ends_with("lm_head."))
      transpose_weight();
    if (is_named("_blocks"))
      transpose_weight(); // The unquantised gpt-oss keeps [expert, in, out].
    return {};
  }

private:
  const checkpoint_tensor& stored(const quantised_part& part) const {
    return model_.tensors[part.tensor];
  }

  bool is_named(std::string_view suffix) const {
    return std::string_view{stored(codes_).name}.substr(weight_.stem.size()) == suffix;
  }

  int64_t rank() const { return std::ssize(weight_.shape); }

  unexpected unknown() const {
    return fail(errc::invalid_argument, "{}",
                unknown_format(fmt::format(
                    "{} as {} {}", config_.method.empty() ? "an unnamed method" : config_.method,
                    to_string(stored(codes_).type), to_string(codes_.shape))));
  }

  unexpected misfit(const quantised_part& part) const {
    return fail(errc::invalid_argument,
                "'{}' of shape {} matches no known format of {} codes of shape {}; cut the model "
                "before it is quantised, or keep this weight whole",
                stored(part).name, to_string(part.shape), to_string(stored(codes_).type),
                to_string(codes_.shape));
  }

  expected<void> describe_codes() {
    static const std::set<std::string> methods{
        "",      "fp8", "fbgemm_fp8", "mxfp8",      "mxfp4",
        "nvfp4", "awq", "gptq",       "auto-round", "compressed-tensors"};
    auto type = stored(codes_).type;
    for (int64_t i = 0; i < rank(); ++i)
      codes_.axes[i] = stored_axis::plain(i);
    weight_.input_dimension = rank() - 1;
    if (is_castable(type) && is_named("weight"))
      return {};
    if (!methods.contains(config_.method) && !config_.method.starts_with("modelopt"))
      return fail(errc::invalid_argument, "{}", unknown_format(config_.method));
    if (scale_ == nullptr && traits_of(type).floating && (is_named("weight") || is_named("")))
      return {};
    if (scale_ == nullptr || rank() < 2)
      return unknown();
    if (is_named("qweight"))
      return describe_awq_or_gptq();
    if (is_named("_blocks") || is_named(".blocks"))
      return describe_mxfp4_blocks();
    if (is_named("weight_packed") && type == dtype::i32)
      return describe_pack_quantized();
    if (size_of(type) > 1)
      return unknown();
    // FP8 models with FP4 experts keep those in I8, with one E8M0 scale for 16 bytes.
    bool is_fp4 = type == dtype::u8 || type == dtype::f4_x2 ||
                  (type == dtype::i8 && has_e8m0_scales() && !scale_->shape.empty() &&
                   scale_->shape.back() * 16 == codes_.shape.back());
    if (is_fp4)
      return describe_fp4();
    if (has_e8m0_scales() && !blocks_.empty())
      blocks_.insert({1, 32});
    return is_named("weight_packed") ? expected<void>{unknown()} : expected<void>{};
  }

  bool has_e8m0_scales() const {
    return stored(*scale_).type == dtype::u8 || stored(*scale_).type == dtype::f8_e8m0;
  }

  /// Both have scales of [groups, out] and zero points that are packed along the outputs. GPTQ
  /// packs its codes of [in, out] along the inputs, and AWQ along the outputs.
  expected<void> describe_awq_or_gptq() {
    static const std::set<std::string> packings{"", "gemm", "gptq", "gptq_v2", "exllama", "ipex"};
    if (!packings.contains(config_.packing))
      return fail(errc::invalid_argument, "{}",
                  unknown_format(fmt::format("{} packed for {}", config_.method, config_.packing)));
    const auto* zeros = weight_.find(quantised_role::zero_point);
    if (zeros == nullptr || rank() != 2 || scale_->shape.size() != 2 || zeros->shape.size() != 2)
      return unknown();
    auto word = 8 * size_of(stored(codes_).type);
    auto outputs = scale_->shape[1];
    bits_ = zeros->shape[1] * word / outputs;
    if (bits_ < 1 || bits_ > 8 || bits_ * outputs != zeros->shape[1] * word)
      return misfit(*zeros);
    if (codes_.shape[1] == outputs && codes_.shape[0] * word % bits_ == 0) {
      weight_.shape = {outputs, codes_.shape[0] * word / bits_};
      codes_.axes = {packed_axis(1, bits_, word), stored_axis::plain(0)};
    } else if (codes_.shape[1] == zeros->shape[1]) {
      weight_.shape = {outputs, codes_.shape[0]};
      codes_.axes = {stored_axis::plain(1), packed_axis(0, bits_, word)};
    } else {
      return unknown();
    }
    return {};
  }

  /// The codes are [expert, out, in / 32, 16 bytes].
  expected<void> describe_mxfp4_blocks() {
    weight_.shape.pop_back();
    if (codes_.shape.back() != 16 || scale_->shape != weight_.shape)
      return misfit(*scale_);
    weight_.input_dimension = rank() - 1;
    weight_.shape.back() *= 32;
    codes_.axes[rank() - 1].values = 32;
    codes_.axes.back() = {};
    blocks_ = {{1, 32}};
    return {};
  }

  /// The codes are packed along the inputs into I32, with no bits between them.
  expected<void> describe_pack_quantized() {
    auto words = codes_.shape.back();
    auto inputs = stated_inputs();
    dims fitting;
    for (auto bits : config_.bits.empty() ? std::set<int64_t>{2, 3, 4, 8} : config_.bits)
      if (inputs ? blocks_in(*inputs * bits, 32) == words
                 : config_.bits.size() == 1 || fits_a_group(bits, words * 32 / bits))
        fitting.push_back(bits);
    if (fitting.size() != 1)
      return fail(errc::invalid_argument,
                  "its {} packed words per row, its weight_shape and config.json do not determine "
                  "how many bits a value has; use the model's own config.json",
                  words);
    bits_ = fitting.front();
    weight_.shape.back() = inputs.value_or(words * 32 / bits_);
    codes_.axes.back() = packed_axis(rank() - 1, bits_, 32);
    return {};
  }

  bool fits_a_group(int64_t bits, int64_t inputs) const {
    return !scale_->shape.empty() &&
           config_.groups_by_bits.contains({bits, inputs / scale_->shape.back()});
  }

  /// The last number of `weight_shape`. A model of which only the headers are at hand has none.
  std::optional<int64_t> stated_inputs() const {
    const auto* part = weight_.find(quantised_role::shape);
    if (part == nullptr || (stored(*part).type != dtype::i64 && stored(*part).type != dtype::i32))
      return std::nullopt;
    auto bytes = read_small_tensor(stored(*part));
    int32_t inputs = 0; // The low half of an I64 comes first.
    if (bytes)
      std::memcpy(&inputs, &*(bytes->end() - size_of(stored(*part).type)), sizeof inputs);
    return inputs > 0 ? std::optional<int64_t>{inputs} : std::nullopt;
  }

  /// Two codes fill a byte along the inputs, which some stacks of experts have before the outputs.
  expected<void> describe_fp4() {
    if (size_of(stored(*scale_).type) > 1 || scale_->shape.size() != codes_.shape.size())
      return unknown();
    auto inputs = rank() - (rank() == 3 && scale_->shape.back() == codes_.shape.back() ? 2 : 1);
    weight_.input_dimension = inputs;
    weight_.shape[inputs] *= 2;
    codes_.axes[inputs] = packed_axis(inputs, 4, 8);
    blocks_.insert({1, has_e8m0_scales() ? 32 : 16});
    return {};
  }

  expected<void> describe_part(quantised_part& part) {
    const auto& shape = part.shape;
    auto count = element_count(shape);
    switch (part.role) {
      case quantised_role::scale: return describe_scale(part);
      case quantised_role::zero_point: return describe_zero_point(part);
      case quantised_role::group_index:
      case quantised_role::input_factor:
        if (rank() != 2 || shape != dims{weight_.shape[1]})
          return misfit(part);
        part.axes = {stored_axis::plain(1)};
        return {};
      case quantised_role::attention: // One number, or one for each head.
        if (count > 1 && (rank() != 2 || count != shape[0] || weight_.shape[0] % count != 0))
          return misfit(part);
        if (count > 1)
          part.axes[0] = block_axis(0, weight_.shape[0] / count);
        return {};
      case quantised_role::per_tensor:
        return describe_per_tensor(part) ? expected<void>{} : misfit(part);
      default:
        return part.role == quantised_role::shape || count == 1 ? expected<void>{} : misfit(part);
    }
  }

  /// One number, one for each expert, or one for each half of each expert's gate and up.
  bool describe_per_tensor(quantised_part& part) const {
    auto count = element_count(part.shape);
    bool is_per_expert = rank() == 3 && !part.shape.empty() && part.shape[0] == weight_.shape[0];
    if (!is_per_expert)
      return count == 1;
    bool has_halves = weight_.name.ends_with("gate_up_proj") && count == 2 * part.shape[0];
    if (count != part.shape[0] && !has_halves)
      return false;
    part.axes[0] = stored_axis::plain(0);
    auto halves = std::find(part.shape.begin() + 1, part.shape.end(), 2) - part.shape.begin();
    if (has_halves)
      part.axes[halves] = {stored_axis::kind::halves,
                           part.shape.size() == 3 ? halves : 3 - weight_.input_dimension};
    return true;
  }

  expected<void> describe_scale(quantised_part& part) const {
    const auto& shape = part.shape;
    // The dimensions of the scale that run along the weight's last two.
    auto [rows, columns] = std::pair{rank() - 2, rank() - 1};
    bool has_both = std::ssize(shape) == rank() && rank() >= 2;
    // Llama 4's down_proj is [expert, in, out], and its scale [expert, out, 1].
    bool is_turned = config_.method == "fbgemm_fp8" && has_both && rank() == 3 && shape[2] == 1;
    if (is_named("qweight") || is_turned) {
      std::swap(rows, columns);
    } else if (rank() == 2 && shape.size() == 4 && shape[1] == 1 && shape[3] == 1) {
      columns = 2; // ModelOpt's FP8 blocks.
      has_both = true;
    }
    for (int64_t i = 0; has_both && i < rank() - 2; ++i) {
      if (shape[i] != weight_.shape[i] && shape[i] != 1)
        return misfit(part);
      part.axes[i] = shape[i] == weight_.shape[i] ? stored_axis::plain(i) : stored_axis{};
    }
    if ((has_both && take_stated_block(part, rows, columns)) || describe_per_tensor(part))
      return {};
    if (rank() == 2 && shape == dims{weight_.shape[0]}) {
      part.axes = {block_axis(0, 1)};
      return {};
    }
    if (!has_both)
      return misfit(part);
    auto down = implied_axis(rank() - 2, weight_.shape[rank() - 2], shape[rows]);
    auto across = implied_axis(rank() - 1, weight_.shape[rank() - 1], shape[columns]);
    bool is_per_channel =
        (shape[columns] == 1 && shape[rows] == weight_.shape[rank() - 2]) ||
        (rank() == 3 && shape[rows] == 1 && shape[columns] == weight_.shape[rank() - 1]);
    if (!is_per_channel && (!blocks_.empty() || !down || !across))
      return unknown_block(part);
    part.axes[rows] = *down;
    part.axes[columns] = *across;
    return {};
  }

  bool take_stated_block(quantised_part& part, int64_t rows, int64_t columns) const {
    auto [height, width] = std::pair{weight_.shape[rank() - 2], weight_.shape[rank() - 1]};
    // Where several fit, one that leaves no short block is the likelier.
    for (bool is_exact : {true, false})
      for (auto block : blocks_) {
        if (weight_.input_dimension != rank() - 1)
          std::swap(block.rows, block.columns);
        if (blocks_in(height, block.rows) != part.shape[rows] ||
            blocks_in(width, block.columns) != part.shape[columns] ||
            (is_exact && (height % block.rows != 0 || width % block.columns != 0)))
          continue;
        part.axes[rows] = block_axis(rank() - 2, block.rows);
        part.axes[columns] = block_axis(rank() - 1, block.columns);
        return true;
      }
    return false;
  }

  unexpected unknown_block(const quantised_part& part) const {
    auto shapes = fmt::format("'{}' of shape {} for a weight of shape {}", stored(part).name,
                              to_string(part.shape), to_string(weight_.shape));
    if (blocks_.empty())
      return fail(errc::invalid_argument,
                  "{} does not determine the block size; put the model's config.json, with its "
                  "quantization_config, beside the weights",
                  shapes);
    auto block = *(config_.blocks.empty() ? blocks_ : config_.blocks).begin();
    return fail(errc::invalid_argument,
                "{} does not fit blocks of {} x {}; use the model's own config.json", shapes,
                block.rows, block.columns);
  }

  /// Zero points lie as the scales do, but may be packed along the outputs.
  expected<void> describe_zero_point(quantised_part& part) const {
    if (scale_ == nullptr || part.shape.size() != scale_->shape.size())
      return element_count(part.shape) == 1 ? expected<void>{} : misfit(part);
    auto scale = *scale_;
    SHARDWIRE_CHECK(describe_scale(scale));
    auto outputs = scale.dimension_along(rank() - 2);
    if (auto word = 8 * size_of(stored(part).type);
        part.shape != scale.shape && bits_ > 0 && outputs >= 0 && scale.axes[outputs].values == 1) {
      scale.shape[outputs] = blocks_in(scale.shape[outputs] * bits_, word);
      scale.axes[outputs] = packed_axis(rank() - 2, bits_, word);
    }
    part.axes = scale.axes;
    return part.shape == scale.shape ? expected<void>{} : misfit(part);
  }

  void transpose_weight() {
    auto exchanged = [&](int64_t along) {
      return along < rank() - 2 ? along : 2 * rank() - 3 - along;
    };
    std::swap(weight_.shape[rank() - 2], weight_.shape[rank() - 1]);
    weight_.input_dimension = exchanged(weight_.input_dimension);
    for (auto& part : weight_.parts)
      for (auto& axis : part.axes)
        axis.along = exchanged(axis.along);
  }

  const checkpoint& model_;
  const quantisation_config& config_;
  quantised_weight& weight_;
  quantised_part& codes_;
  const quantised_part* scale_;
  std::set<block_size> blocks_; ///< Those that the configuration or the format itself names.
  int64_t bits_ = 0;            ///< Of packed integer codes and zero points.
};

} // namespace

std::string unknown_format(std::string_view name) {
  return fmt::format(
      "it is quantised with {}, which Shardwire cannot cut; cut the model before it "
      "is quantised, or keep this weight whole",
      name);
}

void describe_formats(const checkpoint& model, std::span<quantised_weight> weights) {
  auto config = quantisation_config::of(model);
  for (auto& weight : weights) {
    if (!weight.obstacle.empty())
      continue;
    auto described = config.and_then([&](const auto& settings) {
      return format_reader{model, settings, weight}.describe();
    });
    if (!described)
      weight.obstacle = described.error().cause;
  }
}

} // namespace shardwire
