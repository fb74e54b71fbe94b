#pragma once

#include <array>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/services/sync/source/served_tensors.hpp"
#include "shardwire/tensor/kernels/quantise.hpp"

namespace shardwire::sync {

/// What the quantisers of one catalog's versions pass on to each other, so that a version
/// allocates, registers and plans nothing that an earlier one has.
struct quantiser_cache {
  /// An entry's memory, its format and its group. Tied entries have the same.
  using key = std::tuple<uint32_t, int64_t, uint32_t, quant_format, uint64_t>;

  struct output {
    buffer_set_ptr block; ///< That of all the outputs that were made together.
    std::array<std::optional<size_t>, quantised_offer::buffers_each> buffers; ///< In it.
    uint64_t shared = 0; ///< A fingerprint of the neighbours' values that it was filled with.
    bool is_used = true;
    bool is_filled = false;
  };

  using output_map = std::map<key, output>;

  /// Outputs that no version has. Those that its last version did not use are freed.
  std::shared_ptr<output_map> take_outputs();

  std::map<uint64_t, std::shared_ptr<const quantised_offer>> offers; ///< By their rules.
  std::vector<std::shared_ptr<output_map>> outputs;
  int64_t quantised_elements = 0; ///< Total.
};

/// Measures and quantises one version for its readers, each box once however many ask for it. It
/// lives in the source's actor. Requests take turns, so each finds what earlier ones have computed.
class quantiser {
public:
  struct result {
    std::shared_ptr<served_tensors> tensors;
    uint64_t memory_id = 0;
  };

  quantiser(engine& transfers, std::shared_ptr<quantiser_cache> cache, const served_tensors& plain,
            std::vector<int64_t> write_counts, int64_t version)
      : transfers_(transfers),
        cache_(std::move(cache)),
        contents_(plain.contents),
        memory_(plain.memory),
        write_counts_(std::move(write_counts)),
        version_(version) {}

  future<measured> answer(measure asked);
  future<result> answer(quantise asked);

private:
  struct quantised_view {
    uint64_t rules_id = 0;
    std::shared_ptr<const quantised_offer> offer;
    std::shared_ptr<buffer_set> memory;
    std::shared_ptr<served_tensors> tensors;
  };

  static quantiser_cache::key key_of(const catalog_entry& entry, quant_format format,
                                     uint64_t group = 0) {
    return {entry.buffer, entry.offset, entry.form, format, group};
  }

  expected<quantise_source> source_of(const catalog_entry& entry, quant_format format) const;
  expected<quantised_view> view_for(const std::vector<quantise_rule>& rules);
  future<void> allocate(const quantised_offer& offer, const std::vector<uint32_t>& items);
  future<void> fill(const quantised_offer& offer, const quantise& asked);

  engine& transfers_;
  std::shared_ptr<quantiser_cache> cache_;
  std::shared_ptr<const catalog> contents_;
  buffer_set_ptr memory_;
  std::vector<int64_t> write_counts_;
  int64_t version_;
  turn_queue turns_;
  std::map<quantiser_cache::key, std::vector<uint32_t>> measured_;
  std::shared_ptr<quantiser_cache::output_map> outputs_;
  std::map<uint64_t, quantised_view> views_; ///< By their rules.
};

} // namespace shardwire::sync
