#pragma once

/// A back end is one way to move bytes between processes. To add one, implement these three classes
/// and call `register_backend`. `examples/own_backend` is a complete one.
///
/// | Class | One for each | Job |
/// |---|---|---|
/// | `backend` | runtime | Registers memory, connects to peers, and accepts them. |
/// | `channel` | peer that it reads or writes | Moves the pieces of a `transfer`. |
/// | `session` | peer that reads or writes it | Checks requests, and holds memory in use. |
///
/// Their methods run on the runtime's event loop, which is one thread, and must not block, except
/// where a method says otherwise.
///
/// The part of the runtime that calls them is the engine. It handles deadlines, retries, failover,
/// atomics, notifications and the staging of GPU memory. A back end must keep these rules:
///
/// 1. Report success only if each buffer still had its generation after the last byte moved. A
///    buffer's generation is a number that its owner never reuses, and clears when it drops the
///    buffer.
/// 2. End a transfer only when nothing will touch its local memory again. After `channel::abort`,
///    get there soon, whatever the peer does.
/// 3. While a peer's write may still land, keep the buffer's record from `buffer_table::lend`.
/// 4. If a channel ends with writes under way, pass its connection's id to `channel::on_closed`.
///    The engine then has the owner close that session before any later write.
/// 5. Connect through `backend_context::door`, which checks the token, and exchange keys and
///    addresses only on that connection. To get TLS, override `backend::carries`, and give the
///    whole `connection` to a `control_connection`.
/// 6. Find out whether the back end works for a peer by trying it, and fail with
///    `errc::unavailable` where it does not.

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

/// The parts of a runtime that its back ends use. They outlive every channel and session, so a back
/// end may keep a copy of this.
struct backend_context {
  /// The runtime's settings.
  const settings& options;
  /// The event loop. From any thread, `loop.post(task)` runs a task on it.
  event_loop& loop;
  /// The copy threads. `workers.post(task)` runs work there that is too slow for the loop.
  worker_pool& workers;
  /// Makes connections. `door.dial(peer, name, done)` connects to the peer's back end of that name,
  /// and calls `done` on the loop with a `connection` whose token has been checked, or with an
  /// error. `door.self()` is this runtime's address.
  gateway& door;
  /// This runtime's buffers, in which a session looks up what a peer asks for.
  buffer_table& buffers;
  /// Internal. The map from memory to its registrations.
  segment_map& segments;
  /// The runtime's log, with `info(line)` and `warn(line)`. Any thread may use it.
  logger& log;
  /// Internal. Collects the `gpu_counters`.
  gpu_ledger& gpu;
};

/// The side that starts transfers: one back end's path to one peer. It may have several transfers
/// at once.
class channel {
public:
  virtual ~channel() = default;

  /// Describes the path, for `locate`. Each transfer gets its `chunk_bytes` and `parallelism` from
  /// this.
  virtual locality where() const = 0;

  /// Whether this channel can reach the buffer in host memory that has this `route`. An error gives
  /// the reason, and sends that piece to the next back end.
  virtual expected<void> reaches(const buffer_route& route) const = 0;

  /// Whether this channel can write. An error gives the reason, and sends writes to the next back
  /// end.
  virtual expected<void> can_write() const { return {}; }

  /// The same as `reaches`, for a `piece` whose buffer is on a GPU. By default it fails, and the
  /// engine stages the piece through host memory if no other back end reaches it.
  virtual expected<void> reaches_gpu(const transfer_piece& piece, const buffer_route& route) const;

  /// Begins to move `work`. The channel must call `transfer::end` exactly once, on the loop, which
  /// it may do before this returns.
  virtual void start(std::shared_ptr<transfer> work) = 0;

  /// Internal. For small reads, if it has one. It must stop working once the channel has closed.
  virtual std::shared_ptr<shortcut> make_shortcut() { return nullptr; }

  /// Ends `work` soon, whatever the peer is doing. The engine calls it after a cancel, a timeout or
  /// a failure elsewhere in the operation. The transfer may have ended already.
  virtual void abort(transfer& work) = 0;

  /// Ends the channel, and fails its transfers with `reason`.
  virtual void close(const error& reason) = 0;

  /// The engine sets this, and the channel calls it once, when it ends for any reason. The argument
  /// is the `id` of its `connection` if bytes that it wrote may still reach the peer, and otherwise
  /// 0.
  std::function<void(uint64_t unfenced)> on_closed;
};

/// The owner's side of a channel. The engine holds it only weakly, so it must keep itself alive
/// while its connection is open, as by capturing itself in the connection's handlers.
class session {
public:
  virtual ~session() = default;

  /// Says that the buffer with this `generation` has been dropped. If the session holds its record,
  /// it should let go as soon as the peer cannot touch the memory.
  virtual void revoke(uint64_t generation) = 0;

  /// Ends the session. Afterwards nothing from it may reach memory that could be reused. The engine
  /// calls it when the runtime ends, and when the peer asks for a broken channel's writes to be
  /// stopped.
  virtual void close() = 0;

  /// Called after `close`. The future is done when no more of the session's writes can land, which
  /// by default is at once.
  virtual future<void> landed() { return future<void>::of({}); }
};

/// One key for memory that spans several registrations, from `backend::join`.
struct joined_key {
  /// All of the memory under that key.
  extent whole;
  /// Keeps the key valid. It is released with the buffer's record, on any thread.
  std::shared_ptr<const void> keep;
};

/// One way to reach peers' memory, such as shared memory, TCP or verbs. A runtime has one instance
/// of each kind that it uses.
class backend {
public:
  virtual ~backend() = default;

  /// The name under which it was registered, which is also the name to pass to `door.dial`. Any
  /// thread may call this.
  virtual std::string_view name() const = 0;

  /// Whether the local memory of a transfer must be registered too, as for a NIC. If so, each piece
  /// comes with `transfer_piece::pinned`, and the engine assumes that a registration keeps reaching
  /// the same physical pages when others are mapped at its address. Any thread may call this.
  virtual bool needs_local_registration() const = 0;

  /// What its connections carry, which together with the setting `encrypt` decides whether they get
  /// TLS. The default, `traffic::plain`, never does. With `traffic::control` or `traffic::bulk`,
  /// all bytes must go through `connection::tls` if that is set. A `control_connection` that is
  /// given the whole connection does so.
  virtual traffic carries() const { return traffic::plain; }

  /// Whether a peer that it could not reach is worth trying again, as when links come back. If so,
  /// later transfers make the engine try in the background, after 5 s at first and at most 5
  /// minutes apart.
  virtual bool may_recover() const { return false; }

  /// Its name in `gpu_counters`. If that is empty, as by default, it is never given GPU memory. Any
  /// thread may call this.
  virtual std::string_view gpu_route() const { return {}; }

  /// Makes `range` reachable for peers until the result is destroyed. It is called on any thread,
  /// and may block. If it fails with `errc::limit`, the engine ends idle registrations and calls it
  /// again. Memory that it cannot register takes another back end, or for a GPU is staged.
  virtual expected<std::unique_ptr<registration>> register_memory(const memory_range& range) = 0;

  /// May give one key for a buffer whose memory spans several registrations. `index` is this back
  /// end's position in each `region::registrations`. It is called on any thread, and may block.
  /// With no key, as by default, peers get one extent for each registration.
  virtual std::optional<joined_key> join(const pin& /*memory*/, size_t /*index*/) { return {}; }

  /// Adds the back end's own figures, such as `bytes_by_rail`. It is called on any thread.
  virtual void add_counters(counters& /*figures*/) const {}

  /// Releases whatever it has on the loop, which is about to stop.
  virtual void close() {}

  /// Opens a channel to `peer`, and calls `done` once, on the loop. With `errc::unavailable` the
  /// engine goes on to the next back end. Any other error fails the transfers that wait for the
  /// channel.
  virtual void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) = 0;

  /// Makes the session for a connection that a peer has opened with `door.dial`. Its token has been
  /// checked. Returning null refuses it.
  virtual std::shared_ptr<session> serve(connection accepted) = 0;
};

/// Internal.
using backend_list = std::vector<std::shared_ptr<backend>>;

/// Internal. Each of these fails with `errc::unavailable`, and the reason, where it cannot work.
expected<std::shared_ptr<backend>> make_local_backend(const backend_context& context);
expected<std::shared_ptr<backend>> make_shm_backend(const backend_context& context);
expected<std::shared_ptr<backend>> make_libfabric_backend(const backend_context& context);
expected<std::shared_ptr<backend>> make_verbs_backend(const backend_context& context);
expected<std::shared_ptr<backend>> make_tcp_backend(const backend_context& context);

/// What `register_memory` returns in a back end that has nothing to register. Peers then name the
/// memory by its address in the owner.
std::unique_ptr<registration> plain_registration(const memory_range& range);

/// Internal. Registers a range with each back end.
region register_everywhere(const backend_list& backends, const memory_range& range);

} // namespace shardwire
