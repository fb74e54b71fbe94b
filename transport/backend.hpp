#pragma once

// What a back end implements. It all runs on the engine's loop, except where it says otherwise.

#include <memory>
#include <string_view>

#include "shardwire/base/system/log.hpp"
#include "shardwire/net/auth/gateway.hpp"
#include "shardwire/transport/device/gpu_ledger.hpp"
#include "shardwire/transport/engine/counters.hpp"
#include "shardwire/transport/engine/transfer.hpp"
#include "shardwire/transport/memory/registration.hpp"

namespace shardwire {

class buffer_table;
class segment_map;
class shortcut;

/// The parts of an engine that its back ends use. They outlive every channel and session.
struct backend_context {
  const settings& options;
  event_loop& loop;
  worker_pool& workers;
  gateway& door;
  buffer_table& buffers;
  segment_map& segments;
  logger& log;
  gpu_ledger& gpu;
};

/// The side that starts transfers: one back end's way to one peer.
class channel {
public:
  virtual ~channel() = default;

  /// Each transfer is handed its chunk size and parallelism from this.
  virtual locality where() const = 0;

  /// Why this channel cannot reach a buffer that has a route for it, if it cannot.
  virtual expected<void> reaches(const buffer_route& route) const = 0;

  /// Why it can only read, if that is so.
  virtual expected<void> can_write() const { return {}; }

  /// The same as `reaches` for a piece whose buffer is on a GPU.
  virtual expected<void> reaches_gpu(const transfer_piece& piece, const buffer_route& route) const;

  /// A transfer succeeds only if each of its buffers had its generation after the last byte moved.
  virtual void start(std::shared_ptr<transfer> work) = 0;

  /// For small reads, if it has one. It must stop working once the channel has closed.
  virtual std::shared_ptr<shortcut> make_shortcut() { return nullptr; }

  /// Ends a transfer soon, whatever the peer is doing. It may have ended already.
  virtual void abort(transfer& work) = 0;

  /// Ends the channel and its transfers.
  virtual void close(const error& reason) = 0;

  /// The channel calls this once, when it ends. The argument is the id of its connection if bytes
  /// that it wrote may still reach the peer, and else 0.
  std::function<void(uint64_t unfenced)> on_closed;
};

/// The owner's side of a channel. It keeps itself alive while its connection is open.
class session {
public:
  virtual ~session() = default;

  /// The buffer has been dropped: let go of it as soon as the peer cannot touch it.
  virtual void revoke(uint64_t generation) = 0;

  /// Afterwards nothing from this session reaches memory that may be reused.
  virtual void close() = 0;

  /// Done when nothing more lands from a session that is closed.
  virtual future<void> landed() { return future<void>::of({}); }
};

/// One key for memory that has several registrations. It lasts as long as `keep`.
struct joined_key {
  extent whole;
  std::shared_ptr<const void> keep;
};

/// One way to reach peers' memory, such as shared memory, TCP or verbs. An engine has one of each
/// kind that it uses.
class backend {
public:
  virtual ~backend() = default;

  /// Also the purpose of its connections.
  virtual std::string_view name() const = 0;

  /// Whether the local memory of a transfer must be registered too. Its registrations are then
  /// taken to hold pages, and not addresses.
  virtual bool needs_local_registration() const = 0;

  /// Unless this is `plain`, its connections may have TLS, and their bytes then go through
  /// `connection::tls`. A `control_connection` that is given the whole connection sees to that.
  virtual traffic carries() const { return traffic::plain; }

  /// Whether a peer that it could not reach is worth probing again, as when links come back.
  virtual bool may_recover() const { return false; }

  /// Its name in `gpu_counters`. If it has none, it is never given GPU memory.
  virtual std::string_view gpu_route() const { return {}; }

  /// From any thread; it may block. GPU memory that it fails as `errc::unavailable` is staged.
  virtual expected<std::unique_ptr<registration>> register_memory(const memory_range& range) = 0;

  /// From any thread; it may block. `index` is this back end's among a region's registrations.
  /// With nothing, peers get several extents.
  virtual std::optional<joined_key> join(const pin& /*memory*/, size_t /*index*/) { return {}; }

  /// From any thread.
  virtual void add_counters(counters& /*figures*/) const {}

  /// Lets go of what it has on the loop, which is about to stop.
  virtual void close() {}

  /// Tries the real thing. `errc::unavailable` sends the engine on to the next back end.
  virtual void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) = 0;

  /// Null refuses the connection.
  virtual std::shared_ptr<session> serve(connection accepted) = 0;
};

using backend_list = std::vector<std::shared_ptr<backend>>;

// Each fails with `errc::unavailable`, and the reason, where it cannot work.
expected<std::shared_ptr<backend>> make_local_backend(const backend_context& context);
expected<std::shared_ptr<backend>> make_shm_backend(const backend_context& context);
expected<std::shared_ptr<backend>> make_libfabric_backend(const backend_context& context);
expected<std::shared_ptr<backend>> make_verbs_backend(const backend_context& context);
expected<std::shared_ptr<backend>> make_tcp_backend(const backend_context& context);

/// For back ends that have nothing to register: peers name memory by its address.
std::unique_ptr<registration> plain_registration(const memory_range& range);

/// Registers a range with each back end.
region register_everywhere(const backend_list& backends, const memory_range& range);

} // namespace shardwire
