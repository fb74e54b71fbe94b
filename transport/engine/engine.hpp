#pragma once

/// The options of `read`, `write` and `post`, which are methods of `runtime_ref`.

// The engine moves tensors for a runtime, and uses no actors. One thread, the event loop, owns all
// connections and operations, so they need no locks. The exceptions are small reads, which the
// caller's thread makes (shortcut.hpp), and the copies that worker threads make.
//
// A strided copy is a `copy_pattern`: nested loops around one contiguous run. Any range of its
// bytes can be a unit of work for a thread, a TCP frame or an RDMA request.
//
// Where to read on:
//
// - operation.hpp: routing and retries
// - router.hpp: the choice of a back end
// - service.hpp: requests that the owner answers
// - ../buffers/generation_table.hpp: how a reader learns that a buffer was dropped
// - ../buffers/write_grants.hpp: how memory is kept for writers
// - ../memory/segment_map.hpp: registrations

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

/// How far some transfers have come. Pass one as `transfer_options::progress`, to one transfer or
/// to several, and read it from any thread. A small read that finishes within its call is not
/// counted.
struct transfer_progress {
  /// The bytes moved so far. Bytes that a retry moves again count again.
  std::atomic<int64_t> bytes = 0;
  /// How many of the transfers have started and not ended.
  std::atomic<int64_t> running = 0;
  /// Internal. If it is set before the transfers start, each adds its spans.
  std::shared_ptr<timeline> trace;
};

/// The last argument of `read`, `write` and `post`, as in `{.timeout = 5s}`.
struct transfer_options {
  /// How long the transfer may take, including the waits for `ready` and `stream`. After that it
  /// fails with `errc::deadline`. The default is `settings::timeout`.
  std::optional<duration> timeout;
  /// No memory is touched until this future is done. Use it for work that fills the source or still
  /// reads the destination. If it fails, the transfer fails with the same error.
  std::optional<future<void>> ready;
  /// For a write, a tag for the owners. Once every byte has landed, each buffer's `on_write`
  /// listener gets a `write_notice` with this tag, at most once. The write succeeds only after
  /// that, so the owners must be running. A read with a tag fails with `errc::invalid_argument`.
  std::optional<uint64_t> notification;
  /// For local memory on a GPU, the stream that last used it. No memory is touched until the work
  /// that is queued there at the call has finished. Work that you queue after the result, on any
  /// stream, sees what was read.
  gpu_stream stream;
  /// If this is set, the transfer reports its progress there.
  std::shared_ptr<transfer_progress> progress;
};

struct engine_core;

/// Internal. Moves tensors to and from the buffers of peers. Thread-safe.
///
/// A transfer succeeds only if every byte came from, or went to, a buffer that had not been
/// dropped. Whatever its result, it has stopped touching local memory by then. After an error the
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
