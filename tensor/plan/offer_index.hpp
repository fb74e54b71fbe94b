#pragma once

#include "shardwire/tensor/plan/catalog.hpp"
#include "shardwire/tensor/plan/name_table.hpp"

namespace shardwire {

/// Who offers what, by tensor. Tensors that the same sources hold in the same forms share one
/// spread, so the planner does its geometry once for all of them. The catalogs must outlive it.
class offer_index {
public:
  struct holding {
    uint32_t source = 0;
    uint32_t form = 0;
    uint32_t ordinal = 0; ///< Among that source's entries for the tensor.
  };

  explicit offer_index(std::span<const catalog* const> sources);

  /// Every name that some source has. Their positions number the tensors.
  const std::vector<std::string_view>& names() const { return table_.names(); }
  std::vector<uint32_t> find(const catalog::name_list& names) const { return table_.find(names); }

  /// The tensor for each of a source's own names.
  const std::vector<uint32_t>& tensors_of(uint32_t source) const { return *numberings_[source]; }

  uint32_t spread_of(uint32_t tensor) const { return spreads_[tensor]; }

  /// In the order of the sources.
  std::vector<holding> holdings(uint32_t spread) const;

  /// Equal for tensors that are one and the same memory at a source.
  uint32_t tie_group(uint32_t tensor) const;

private:
  /// A spread is the path from a node back to node 0.
  struct node {
    holding last;
    uint32_t earlier = 0;
    uint32_t newest_child = 0;
  };

  void add_entries(uint32_t source, const catalog& offered);

  name_table table_;
  std::vector<std::shared_ptr<const std::vector<uint32_t>>> numberings_;
  std::vector<uint32_t> spreads_;
  std::vector<node> nodes_{1};
  std::unordered_map<uint32_t, uint32_t> tied_to_;
};

} // namespace shardwire
