#pragma once

// The files of `config/families/`, which docs/families.md explains. Names in them are those of
// modules, such as "q_proj", and stand for the module's weight and bias.

#include <map>
#include <string>
#include <vector>

#include "shardwire/base/encoding/json.hpp"

namespace shardwire {

using name_list = std::vector<std::string>;

/// The linear layers of one attention module or MLP, which `tp` cuts together.
struct family_block {
  /// What the cut dimension, or one section of it, counts.
  enum class content : uint8_t {
    units,     ///< An MLP's hidden units.
    query,     ///< The query heads, each of the head size.
    key_value, ///< The key/value heads, each of the head size.
    heads,     ///< The query heads, each of any size.
  };

  struct member {
    enum class role : uint8_t {
      column,   ///< Its outputs are cut.
      row,      ///< Its inputs are cut, and the ranks' outputs add up.
      per_head, ///< It applies to each head alike, so every rank has all of it.
      whole,
    };

    std::string name;
    role what = role::whole;
    std::vector<content> sections;
    int64_t interleaved = 1; ///< How many parts alternate, unit by unit or head by head.
    bool is_required = false;
  };

  std::string in = "*";        ///< A glob for the module's name.
  bool is_stacked = false;     ///< The first dimension counts experts.
  bool is_transposed = false;  ///< Matrices are [in, out].
  int64_t key_value_heads = 0; ///< If the block has a fixed number.
  std::vector<member> members;

  bool is_attention() const;
};

/// How the tensors of a decoder or a tower are named, and what `tp` and `pp` do to them.
struct model_family {
  /// A family that has parts has no rules of its own. Its last part is the language model.
  struct part {
    name_list match;
    std::string family; ///< Empty: a tower stays whole, and a language model's type decides.
    name_list config;
    json defaults;
    std::string condition; ///< A key of `config.json` that is false if the model lacks this part.
    bool is_on_last_stage = false;
  };

  std::string name;
  name_list model_types;
  name_list
      tied_by_default; ///< The types whose head is the embedding, unless a flag says otherwise.
  std::vector<part> parts;
  std::map<std::string, name_list> counts; ///< The keys of `config.json` that give each number.
  std::string layer_list;                  ///< The name before a layer's number. Empty: any.
  std::vector<family_block> blocks;
  name_list embeddings;
  name_list output_heads;
  name_list first_stage;
  name_list last_stage;
  name_list routers;
  name_list whole; ///< A layer's other matrices, which no rank needs a part of.
  name_list required_in_model;
  name_list required_in_layer;
  std::map<std::string, name_list> required_in_layer_if; ///< By a flag of `config.json`.

  /// For a name that a file has.
  static const model_family& named(std::string_view name);

  /// The family "unknown" if none lists this type.
  static const model_family& of_type(const json& model_type);

  bool is_known() const { return name != "unknown"; }

  const name_list& keys_of(const std::string& count) const;
};

} // namespace shardwire
