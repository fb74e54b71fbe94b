#pragma once

#include <list>

#include "shardwire/actors/buffers/buffer_set.hpp"
#include "shardwire/services/sync/reader/source.hpp"
#include "shardwire/tensor/plan/quantised_offer.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"

namespace shardwire::sync {

/// One source's reads, ready to run between these two sets of memory.
struct prepared_reads {
  uint64_t source_memory = 0;
  uint64_t target_memory = 0;
  buffer_mask needed;
  read_program program;
  /// Casts straight from mapped GPU memory. Only trying tells whether that can be mapped, so they
  /// run first and by themselves.
  read_program gpu_casts;
};

/// A box of a tensor that one entry of a source has and one of the reader wants.
struct box_read {
  uint32_t source_entry = 0;
  uint32_t target_entry = 0;
  box region;
};

/// One source's part of a plan. Masks are over the reader's buffers, unless they say otherwise.
class source_plan {
public:
  source_plan(std::shared_ptr<source> from, const catalog& wanted,
              std::shared_ptr<const read_plan> plan, size_t index, int64_t own_slot_bytes,
              std::shared_ptr<const quantised_offer> quantised = {});

  /// The same plan with only some of its reads. `wanted` may number its buffers in another way.
  source_plan restricted_to(const catalog& wanted, std::vector<planned_read> some) const;

  /// The plan for other reads from the same source.
  source_plan of_boxes(std::span<const box_read> boxes) const;

  const std::shared_ptr<source>& from() const { return from_; }
  uint64_t catalog_id() const { return about_.catalog_id; }

  /// Whether the source is ready, and still the one that this was planned for.
  bool is_current() const;
  bool casts_directly() const;

  /// Its source's number in the plan.
  size_t index() const { return index_; }

  /// Drops the prepared reads, and with them their registrations.
  void forget_programs() { programs_.clear(); }

  /// Sets the buffers that it reads from a source buffer whose flag is `value`. An empty mask of
  /// the source's has no flag set.
  void mark_readers_of(const buffer_mask& of_source, bool value, buffer_mask& targets) const;

  /// Sets the buffers that it reads from this item of its quantised offer, or from a later one.
  void mark_readers_from_item(uint32_t first, buffer_mask& targets) const;

  bool packs_any() const { return packs_any_; }
  bool reads_any(const buffer_mask& needed) const;

  /// Empty unless it has been built lately.
  std::shared_ptr<const prepared_reads> find(uint64_t source_memory, const buffer_set& target,
                                             const buffer_mask& needed);

  /// The source's buffers that it reads, directly or not.
  std::vector<uint32_t> source_buffers() const;

  /// The source's buffers whose handles `build` needs, and that are not among these.
  std::vector<uint32_t> unknown_buffers(const buffer_mask& needed,
                                        const source::handle_map& known) const;

  expected<std::shared_ptr<const prepared_reads>> build(uint64_t source_memory,
                                                        const buffer_set& target,
                                                        const buffer_mask& needed,
                                                        const source::handle_map& remotes);

private:
  const std::vector<planned_read>& reads() const {
    return restriction_ ? *restriction_ : plan_->by_source[index_];
  }
  uint32_t source_buffer(const planned_read& read) const;
  /// As the publisher counts them, and so the original of one that is quantised.
  uint32_t published_buffer(const planned_read& read) const;
  uint32_t target_buffer(const planned_read& read) const;
  bool is_direct(const planned_read& read) const;
  bool can_cast_from_mapping(const buffer_descriptor& buffer, const view& target) const;

  std::shared_ptr<source> from_;
  source::profile about_;
  std::shared_ptr<const quantised_offer> quantised_;
  const catalog* wanted_;
  std::shared_ptr<const read_plan> plan_;
  size_t index_;
  std::optional<std::vector<planned_read>> restriction_;
  int64_t slot_bytes_;
  bool packs_any_;
  std::list<std::shared_ptr<const prepared_reads>> programs_; ///< The last used comes first.
};

} // namespace shardwire::sync
