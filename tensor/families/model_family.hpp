#pragma once

/// A family is a JSON file in `config/families`. The files are compiled into the program, so to
/// support a new architecture, add a file and rebuild. `llama.json` is a complete example, and most
/// others extend it.
///
/// A name in a family file is the end of a module's name. For example, `q_proj` stands for every
/// `*.q_proj.weight` and its bias.
///
/// ### Keys of a family
///
/// - `name` is the name by which other files refer to the family.
/// - `model_types` lists the values of `model_type` that select it.
/// - `tied_by_default` lists those of its types whose output head is the embedding when
///   `config.json` does not say.
/// - `extends` names another family, to which this file is applied as a JSON merge patch (RFC
///   7396). A `null` removes a key.
/// - `counts` lists the keys of `config.json` that give the numbers of `query_heads`,
///   `key_value_heads`, `layers` and `experts`.
/// - `layer_list` is the name that comes before a layer's number, such as `layers`.
/// - `blocks` describes each kind of attention module and MLP. A module is taken to be the kind of
///   which it has the most tensors, and whose shapes agree with its own.
/// - `embeddings` and `output_heads` list the tensors that are cut by vocabulary.
/// - `routers` and `whole` list the matrices of a layer that stay whole.
/// - `first_stage` and `last_stage` say where `pp` puts the other tensors outside the layers.
/// - `required` lists the tensors whose absence the command reports: those of the `model`, those of
///   each `layer`, and under `layer_if` those that a layer has when a flag of `config.json` is
///   true.
/// - `parts` replaces the keys from `counts` on in a model with towers, such as a vision encoder.
///   It lists the towers and then the language model.
///
/// ### Keys of a part
///
/// - `match` lists globs for the names of its tensors. The language model gets all that remain.
/// - `family` names its family. A tower without one stays whole. A language model without one goes
///   by the `model_type` of its own configuration.
/// - `config` is the path of its nested configuration, and `defaults` has values for keys that this
///   lacks.
/// - `"stage": "last"` puts a tower on the last pipeline stage instead of the first.
/// - `if` names a flag of `config.json` that says whether the model has this part.
///
/// ### Keys of a block
///
/// - `column` has the layers that are cut by their outputs, and `row` those that are cut by their
///   inputs. For each layer it says what the cut dimension holds: an MLP's `units`, the `query`
///   heads, the `key_value` heads, `heads` of any size, or a list of these for a fused tensor.
/// - `interleaved` gives, for a fused layer whose parts alternate, the number of parts.
/// - `optional` lists the layers that a module may lack. These may also be plain vectors, such as
///   gpt-oss's `sinks`.
/// - `per_head` lists the norms that apply to each head alike.
/// - `shared` and `whole` list other tensors, which every rank holds. A module must have the shared
///   ones.
/// - `in` is a glob that the module's name must match.
/// - `transposed` says that matrices are stored as `[in, out]`.
/// - `stacked` says that a first dimension counts experts.
/// - `key_value_heads` is the number of those heads, if the architecture fixes it.

// tests/cli/test_families.py runs every type that a file lists. If a new type's tiny model needs
// special sizes, add them to tests/cli/tiny_models.py.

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
