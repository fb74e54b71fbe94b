#pragma once

/// The formats that Shardwire quantises to. The page "File formats" describes their codes and
/// scales. The functions here may be called from any thread.

#include <optional>
#include <span>

#include "shardwire/tensor/core/box.hpp"
#include "shardwire/tensor/kernels/quantise_terms.hpp"

namespace shardwire {

/// Internal. A format stores a stack of matrices, in its last two dimensions, as up to three
/// tensors: codes, a scale for each block, and a scale for each matrix.
struct quant_traits {
  quant_format format{};
  std::string_view name;
  dtype code_type = dtype::u8; ///< Two FP4 codes fill a U8, with the even column in the low half.
  int64_t block_rows = 1;
  int64_t block_columns = 0; ///< 0 is a whole row.
  dtype scale_type = dtype::f32;
  /// What the scales' names add to the tensor's. Each is empty if the format has no such scales.
  std::string_view block_suffix;
  std::string_view matrix_suffix;
};

/// Internal. In the order of the enumerators.
std::span<const quant_traits> all_quant_formats();

/// Internal.
inline const quant_traits& traits_of(quant_format format) {
  return all_quant_formats()[static_cast<size_t>(format)];
}

/// Internal. Whether a number that came from a peer names a format.
inline bool is_known_value(quant_format format) {
  return static_cast<size_t>(format) < all_quant_formats().size();
}

/// The format called `name`, which is "fp8_block", "fp8_tensor", "fp8_channel", "mxfp8", "mxfp4" or
/// "nvfp4". Fails with `errc::invalid_argument` for any other.
expected<quant_format> parse_quant_format(std::string_view name);

/// Internal. Values that are needed to quantise a box, and that depend on its neighbours too. They
/// are the bits of F32s, in row-major order. The holders' values are merged by taking the largest,
/// and a holder that has no part in a value contributes 0.
struct shared_area {
  enum class kind : uint8_t {
    matrices, ///< The largest magnitude in each matrix.
    blocks,   ///< The same in blocks that the box cuts through.
    column,   ///< The elements of a column, where a cut parts the two FP4 codes of a byte.
  };

  kind what{};
  box cells; ///< Among the whole tensor's matrices, blocks or elements.
};

/// Internal. A box of a tensor, and where its codes and scales lie in the tensors that store them.
struct quantised_box {
  quant_format format{};
  dims whole;
  box region;

  /// Refuses a shape that the format cannot store.
  static expected<quantised_box> of(quant_format format, dims whole, box region);

  /// The box that is the whole tensor.
  quantised_box all() const { return {format, whole, box::whole(whole)}; }

  /// The byte of two FP4 codes belongs to the box that has its even column. So this may be empty.
  box codes() const;
  /// Every block that the box touches.
  box blocks() const;
  /// For a lone matrix it is one of one.
  box matrices() const;
  /// The elements of some of the whole tensor's blocks.
  box elements_of(box cells) const;

  /// What its holder measures for the neighbours, and what it needs once they are merged.
  std::vector<shared_area> measured() const { return areas(region.offset.back()); }
  std::vector<shared_area> needed() const {
    return areas(region.offset.back() + region.shape.back());
  }

  int64_t block_rows() const { return traits_of(format).block_rows; }
  int64_t block_columns() const;

private:
  std::vector<shared_area> areas(int64_t column) const;
};

/// Internal. The number of values in all of `areas`.
int64_t cell_count(std::span<const shared_area> areas);

} // namespace shardwire
