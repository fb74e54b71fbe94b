#pragma once

#include <map>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/tensor/io/safetensors.hpp"
#include "shardwire/tensor/kernels/quant_format.hpp"
#include "shardwire/tensor/plan/catalog.hpp"

namespace shardwire {

/// Asks for the tensors whose names match a glob to arrive quantised.
struct quantize_pattern {
  /// The glob, such as `*.weight`.
  std::string glob;
  /// The format in which those tensors arrive.
  quant_format format{};
};

/// Groups of layers that an engine fuses into one, and that must therefore share the scale of a
/// whole matrix. A layer is named as it appears between the dots of a tensor's name, as in
/// `{{"w1", "w3"}}`.
using fused_layers = std::vector<std::vector<std::string>>;

/// The default groups: attention's Q, K and V, an MLP's gate and up, and the like. The page "File
/// formats" lists them.
fused_layers usual_fused_layers();

/// What checkpoints call the tensor that has the codes of this one.
std::string codes_name_of(const std::string& name, quant_format format);

/// The tensors that store a whole one of that shape: its codes, and then its scales.
expected<std::vector<tensor_info>> stored_tensors(const std::string& name, const dims& shape,
                                                  quant_format format);

/// Which of a reader's destinations hold quantised tensors. Those are the ones that match a pattern
/// and have the dtype of its codes, so `*.weight` leaves a BF16 norm as it is.
class quantised_targets {
public:
  struct target {
    quant_format format{};
    std::string codes_name;
    bool reads_matrix_scale = true; ///< False if its destination is that of another tensor too.
    std::vector<std::string> tied;  ///< The tensors whose matrix scale has the same destination.
    std::optional<error> obstacle; ///< Why it cannot be filled from a tensor that is not quantised.
  };

  quantised_targets() = default;

  /// Also gives the destinations the dtypes and shapes of a `quantised_offer`, where those are the
  /// same memory under another description.
  quantised_targets(weights& destinations, const std::vector<quantize_pattern>& patterns,
                    fused_layers fused);

  /// For a reader that takes whatever there is: every matrix of the sources that matches a pattern.
  quantised_targets(std::span<const std::shared_ptr<const catalog>> sources,
                    const std::vector<quantize_pattern>& patterns, fused_layers fused);

  /// By the names that sources give them.
  const std::map<std::string, target>& all() const { return targets_; }

  /// The sorted names of the tensors that share a matrix's scale with this one, itself included.
  /// Not all of them need exist.
  std::vector<std::string> group_of(const std::string& name) const;

  /// Equal for readers whose tensors of one name have the same bits.
  std::string signature() const;

private:
  quantised_targets(const std::vector<quantize_pattern>& patterns, fused_layers fused);

  std::optional<quant_format> format_for(const std::string& name) const;
  void find_targets(const weights& destinations);
  void merge_tied_scales(weights& destinations);
  void check_scales(const weights& destinations);

  std::vector<std::pair<glob_set, quant_format>> patterns_;
  fused_layers fused_;
  std::map<std::string, target> targets_;
};

} // namespace shardwire
