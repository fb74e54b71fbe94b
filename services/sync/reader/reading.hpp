#pragma once

#include "shardwire/services/sync/reader/ring_reader.hpp"

namespace shardwire::sync {

/// Fills the needed buffers from leased sources, and has each lease confirmed after its last byte.
/// It may be destroyed only once `advance` has given a result.
class reading {
public:
  reading(const read_context& context, buffer_mask needed)
      : context_(context), needed_(std::move(needed)) {}

  enum class lease_use : uint8_t { last, goes_on };

  /// The lease must be granted, and outlive this.
  void add(source_plan& part, ticket& lease, lease_use use = lease_use::last);

  /// False until it has succeeded, or has failed and memory is quiet.
  expected<bool> advance();

  void abort(const error& reason);

  /// Whether it depends on bytes to move, and not on a message.
  bool is_transferring() const;

  /// A source that has not finished, if any.
  const source* slowest() const;

private:
  struct leg {
    source_plan& part;
    ticket& lease;
    lease_use use;
    bool has_asked = false;
    std::shared_ptr<const read_program> program;
    std::optional<future<transfer_report>> direct;
    std::optional<ring_reader> ring;
    bool is_confirming = false;
  };

  expected<bool> advance(leg& one);
  expected<bool> start(leg& one);

  read_context context_;
  buffer_mask needed_;
  std::list<leg> legs_;
  std::optional<error> failure_;
};

/// What a reading that is late is waiting for.
error still_being_read(const source& slowest, int64_t version);

/// It rises while any transfer makes progress.
int64_t bytes_moved_by(engine& transfers);

} // namespace shardwire::sync
