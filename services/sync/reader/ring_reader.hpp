#pragma once

#include <array>

#include "shardwire/services/sync/subscriber.hpp"
#include "shardwire/services/sync/reader/destination.hpp"
#include "shardwire/services/sync/reader/source_plan.hpp"

namespace shardwire::sync {

/// What every read of one pull has in common.
struct read_context {
  mailbox& box;
  landing_slots& landing;
  const buffer_set& target;
  moment deadline;
  pull_report& report;

  /// Later than the pull's own deadline, whose error says more.
  transfer_options limits() const {
    return {.timeout = deadline - now() + std::chrono::seconds{1}, .stream = gpu_stream::none()};
  }
};

/// Has a source pack chunk after chunk, and reads each slot while the next are being filled.
class ring_reader {
public:
  ring_reader(const read_context& context, ticket& lease, const std::vector<chunk>& chunks)
      : context_(context), lease_(lease), chunks_(chunks) {}

  /// False until every chunk is in place.
  expected<bool> advance();

  void cancel(const error& reason);
  bool is_transferring() const;
  bool is_quiet() const;

private:
  struct slot {
    const chunk* content = nullptr;
    std::optional<handle> ring; ///< Once the chunk is in it.
    landing_slots::slot landing;
    std::optional<future<transfer_report>> read;
    std::optional<future<void>> scatter;
  };

  /// Leaves the slot empty once its chunk is in place.
  expected<void> drain(uint32_t index);
  expected<void> start_read(uint32_t index);

  const read_context& context_;
  ticket& lease_;
  const std::vector<chunk>& chunks_;
  size_t next_ = 0;
  std::array<slot, ring_slots> slots_;
};

} // namespace shardwire::sync
