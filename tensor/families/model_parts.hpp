#pragma once

// A checkpoint's tensors as the language model, towers, layers and blocks of its family.

#include "shardwire/tensor/families/model_config.hpp"
#include "shardwire/tensor/families/model_family.hpp"

namespace shardwire {

/// A name with a number in it, such as "model.layers" and 7 of "model.layers.7.mlp.up_proj.weight".
struct numbered_name {
  std::string_view list;
  int64_t number = 0;
};

/// The first number that follows the name `list`, or that follows any name if `list` is empty.
std::optional<numbered_name> number_in(std::string_view name, std::string_view list);

/// The name with `mark` for each of its numbers, which is the same in every layer and expert.
std::string with_numbers_as(std::string_view name, std::string_view mark);

/// If `name` is the weight or bias of a module called `member`, or is called that itself, gives the
/// name of the module that has the member.
std::optional<std::string_view> parent_of(std::string_view name, std::string_view member);

bool is_one_of(std::string_view name, const name_list& members);

bool is_bias(std::string_view name);

/// The language model or one tower.
struct model_part {
  const model_family* family = nullptr; ///< Null if the part stays whole.
  const model_family::part* declared = nullptr;
  model_config config;
  std::vector<size_t> tensors;
  bool is_tower = false;

  std::optional<numbered_name> layer_of(std::string_view name) const {
    return number_in(name, family->layer_list);
  }
};

/// The language model comes last. Each tensor is in one part.
std::vector<model_part> split_into_parts(const checkpoint& model, const model_config& config);

/// The tensors of one module that are members of one block.
struct block_match {
  const family_block* block = nullptr;
  std::vector<std::pair<const family_block::member*, size_t>> tensors; ///< In the block's order.
};

/// By a module's name and whether it is attention, the blocks that it may be, the fullest first.
using block_matches = std::map<std::pair<std::string_view, bool>, std::vector<block_match>>;

/// A tower's blocks count only inside its layers.
block_matches match_blocks(const checkpoint& model, const model_part& part);

} // namespace shardwire
