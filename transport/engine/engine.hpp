#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwire/base/async/future.hpp"
#include "shardwire/base/settings.hpp"
#include "shardwire/transport/buffers/buffer.hpp"
#include "shardwire/transport/engine/batch.hpp"
#include "shardwire/transport/engine/counters.hpp"
#include "shardwire/transport/engine/locality.hpp"
#include "shardwire/transport/memory/scanner.hpp"

namespace shardwire {

class timeline;

/// How far some transfers have come. Any thread may read it.
struct transfer_progress {
  std::atomic<int64_t> bytes = 0;   ///< It rises while they move.
  std::atomic<int64_t> running = 0; ///< How many have not ended.
  std::shared_ptr<timeline> trace;  ///< If it is set before they start, each adds its spans.
};

struct transfer_options {
  /// From the call on. The default is `settings::timeout`.
  std::optional<duration> timeout;
  /// Nothing is touched until this is done, such as the work that fills or last reads the memory.
  std::optional<future<void>> ready;
  /// For a write: once every byte has landed, each buffer's `on_write` gets this tag, at most once.
  /// Success then means that the owners have been told.
  std::optional<uint64_t> notification;
  /// Nothing is touched until its work is done. Work that is queued after the result, on any
  /// stream, sees what was read.
  gpu_stream stream;
  /// If it is set, the transfer counts itself there.
  std::shared_ptr<transfer_progress> progress;
};

struct engine_core;

/// Moves tensors to and from the buffers of peers. Thread-safe, and free of actors.
///
/// A transfer succeeds only if every byte came from, or went to, a buffer that still lived.
/// Whatever its result, it has stopped touching local memory by then; after an error the
/// destination may be partly written.
class engine {
public:
  static expected<std::unique_ptr<engine>> start(const settings& options);

  engine(const engine&) = delete;
  engine& operator=(const engine&) = delete;

  /// Fails what is pending and drops every buffer. Do not destroy it from a future's callback.
  ~engine();

  const peer_id& self() const;

  /// The back ends that work in this process, in the order in which they are tried.
  std::vector<std::string> transports() const;

  counters statistics() const;
  std::vector<registered_range> registrations() const;
  std::vector<handle> buffers() const;

  /// Replaces the scanner. Buffers and handles stay valid.
  void set_scanner(std::shared_ptr<segment_scanner> scanner);

  /// Ends every idle registration, as is worth doing after an allocator has emptied its cache.
  void release_idle_registrations();

  /// Opens a tensor to peers. It blocks while memory is scanned and registered, and for its stream.
  expected<buffer> expose(const view& tensor, const buffer_options& options = {});

  future<transfer_report> post(const batch& prepared, const transfer_options& options = {});

  future<transfer_report> read(std::span<const transfer_item> items,
                               const transfer_options& options = {});
  future<transfer_report> write(std::span<const transfer_item> items,
                                const transfer_options& options = {});
  future<transfer_report> read(const handle& source, const view& target,
                               const transfer_options& options = {});
  future<transfer_report> write(const handle& target, const view& source,
                                const transfer_options& options = {});

  /// Atomics on one writable I64 or U64, which give its old value. The owner applies them, so they
  /// are atomic against each other and against its own `std::atomic_ref`, or its kernels' atomics.
  /// None is retried: if one was sent and no answer came, it fails as `errc::unknown_outcome`.
  future<uint64_t> fetch_add(const handle& word, uint64_t addend,
                             std::optional<duration> timeout = {});
  future<uint64_t> compare_swap(const handle& word, uint64_t compare, uint64_t desired,
                                std::optional<duration> timeout = {});

  /// Copies between two views of this process that do not overlap, on any devices and in any
  /// strides, and casts as PyTorch does. Its deadline is the configured one.
  future<void> convert(const view& source, const view& target, gpu_stream stream = {});

  /// Finds out how near peers are, by opening the channels that transfers would use.
  future<locality> locate(const peer_id& peer);
  future<group_locality> locate(std::vector<peer_id> peers);

  /// Closes the channels to a peer unless a transfer needs them. The next transfer opens new ones.
  void release_channels(const peer_id& peer);

  /// For the layers above, and not part of the interface.
  engine_core& core() { return *core_; }

private:
  explicit engine(std::unique_ptr<engine_core> core);

  std::unique_ptr<engine_core> core_;
};

} // namespace shardwire
