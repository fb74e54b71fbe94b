#pragma once

#include "shardwire/tensor/plan/quantised_offer.hpp"
#include "shardwire/tensor/plan/quantised_targets.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"

namespace shardwire {

/// What one source does so that a reader gets quantised tensors.
struct quantised_share {
  std::vector<quantise_rule> rules;
  std::shared_ptr<const quantised_offer> offer; ///< With the reader's names.
  std::vector<uint32_t> items;                  ///< Those of the offer that the reader uses.
  std::vector<std::pair<uint32_t, quant_format>> measured_entries;
  /// Where each value that it measures is merged, and where each that its items need comes from.
  std::vector<uint32_t> measured_slots;
  std::vector<uint32_t> needed_slots;

  /// A leading part of `items`, and of `needed_slots`.
  struct batch {
    size_t items = 0;
    size_t needed_slots = 0;
  };

  static constexpr size_t most_batches = 4;

  /// A reader reads one batch while the source quantises the next. The first has every item whose
  /// replicas are compared, and the last has all items.
  std::vector<batch> batches;
};

/// A reader's plan for quantising at its sources. Trainers have no links to each other, so the
/// reader carries between them the few values that cross their cuts.
class quantise_plan {
public:
  using catalog_list = std::vector<std::shared_ptr<const catalog>>;

  /// A tensor that the sources have quantised already is left as it is.
  static expected<quantise_plan> of(const quantised_targets& targets, const catalog_list& sources);

  /// What to plan the reads on.
  catalog_list offers() const;

  /// Sets what each source measures and quantises for these reads.
  expected<void> add_reads(const read_plan& reads);

  std::vector<quantised_share> shares; ///< One for each source.
  uint32_t slots = 1;                  ///< The first takes the values that nobody needs.

private:
  struct holder {
    uint32_t source = 0;
    uint32_t entry = 0;
  };

  /// One that is quantised, or whose values count for another's scale.
  struct source_tensor {
    std::string name;
    std::vector<holder> holders;
    const quantised_targets::target* target = nullptr; ///< Null unless it is quantised.
    std::vector<uint32_t> group;                       ///< With itself.
    uint64_t group_id = 0;
    quant_format format{};
    std::optional<box> measured; ///< Holds all the elements that some needed value depends on.
  };

  using slot_key = std::pair<uint32_t, shared_area::kind>;

  const binding_form& form_of(holder one) const;
  void find_holders();
  void find_groups(const quantised_targets& targets);
  expected<void> make_offers();
  void add_needs(quantised_share& share, uint32_t tensor, const quantised_box& place);
  expected<void> add_measuring(uint32_t tensor);
  std::unordered_map<int64_t, uint32_t>& slots_for(uint32_t tensor, shared_area::kind what);

  catalog_list sources_;
  std::vector<source_tensor> tensors_;
  std::unordered_map<std::string, uint32_t> numbers_;
  /// For each list of names, each name's place in `tensors_` if it has one.
  std::map<const catalog::name_list*, std::vector<std::optional<uint32_t>>> numbering_;
  std::map<slot_key, std::unordered_map<int64_t, uint32_t>> slot_numbers_; ///< By a cell's place.
};

} // namespace shardwire
