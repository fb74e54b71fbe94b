#pragma once

#include <array>

#include "shardwire/tensor/kernels/quant_format.hpp"
#include "shardwire/tensor/plan/catalog.hpp"

namespace shardwire {

/// A reader's wish for one tensor of a source's catalog.
struct quantise_rule {
  uint32_t name = 0;
  quant_format format{};
  /// Stands for the tensors that it shares its matrix's scale with. 0 is none.
  uint64_t group = 0;
  bool offers_matrix_scale = true;

  static void fields(auto& self, auto& visit) {
    visit(self.name, self.format, self.group, self.offers_matrix_scale);
  }
};

/// A source's catalog as it would be if some of its tensors were stored quantised. A reader and
/// the source each work it out, and so agree on the numbers of entries and buffers.
///
/// The codes take their tensor's name. The scales get new names, after all others and in the order
/// of the rules: the blocks' before the matrices'.
struct quantised_offer {
  /// Each item has three buffers: for its codes, its blocks' scales and its matrices' scales.
  static constexpr uint32_t buffers_each = 3;

  /// One entry of the original catalog that a rule applies to.
  struct item {
    catalog_entry origin;
    quantise_rule rule;
  };

  catalog contents; ///< Its `names` are the caller's to set.
  std::vector<item> items;
  uint32_t first_buffer = 0; ///< Those before it are the original catalog's.

  /// The rules' names must rise.
  static expected<quantised_offer> of(const catalog& original,
                                      std::span<const quantise_rule> rules);

  std::optional<uint32_t> item_of(uint32_t buffer) const;

  /// The original buffer that a buffer is made from, or else is.
  uint32_t origin_of(uint32_t buffer) const;
};

/// Refuses an entry whose values cannot be quantised as the whole tensor's would be.
expected<quantised_box> place_of(const binding_form& form, quant_format format);

/// The forms of an item's three buffers. One that would be empty is left out.
std::array<std::optional<binding_form>, quantised_offer::buffers_each> stored_forms(
    const quantised_box& place, claim kind = claim::shard);

} // namespace shardwire
