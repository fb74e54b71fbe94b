#pragma once

/// The store keeps tensors and state dicts under keys, beyond the life of the process that put
/// them. **It is in memory only, and has one copy of each value.**
///
/// A store consists of *volumes*, each of which is an actor in some process. A volume's values are
/// lost when its process ends. A hash of each key picks the volume that keeps track of it, which is
/// the key's *home*, so there is no controller. A single tensor is stored at its home, and a state
/// dict is spread over all volumes. Clients read and write the volumes' memory directly, over the
/// best back end for each. The number of volumes is fixed.
///
/// A reader gets all of one value, however often the key is overwritten meanwhile. It may read into
/// any sharding, strides and castable dtype. As in weight sync, a cast that would make a finite
/// value infinite is an error. A batch is not atomic across its keys.
///
/// If a get fails after it has begun to fill its destination, the error says so. With the option
/// `stage`, it reads into new host memory first, so a failed read leaves the destination as it was.
///
/// ### Several writers
///
/// Each writer puts its own shards, with the same `version` and the same number of `writers`. The
/// value appears when the last writer has finished and the shards cover every tensor. Until then,
/// readers get the old value. A whole tensor that several writers put must match a glob of
/// `replicated`.
///
/// Elements that several writers put are compared by full digests. If they differ, the last put
/// fails with a mismatch error (`errc::mismatch`, or `MismatchError`), all the writers' shards are
/// dropped, and the key keeps its value.
///
/// A put whose version is not above the key's fails with a version-gone error
/// (`errc::version_gone`, or `VersionGoneError`), except that a single writer may repeat the key's
/// version. A run with a new name, or a restarted run, may put any version if it began after the
/// key got its value. That lets a job resume from an earlier checkpoint.
///
/// ### Runs and failed writers
///
/// Only shards of the same run make up a value. The run comes from the launcher, or from the put's
/// option `run`. Shards that are waiting for other writers are dropped in these cases:
///
/// - Their writer fails: it exits with a status other than 0, gets a fatal signal, is stopped with
///   its mesh, or is unreachable for about 30 s. `_exit` and `os._exit` count as failures, except
///   in a child of Python's `multiprocessing`.
/// - Another writer has been restarted since they were put, and so may have other values. Their
///   writer can put them again.
/// - Their run has ended: all writers that have put have exited with 0, and then either another run
///   puts the key, or no writer comes within the timeout. That is the put's `timeout` or the
///   volume's `timeout` setting, whichever is longer.
/// - The key gets that version or a later one, or is deleted.
///
/// Two runs with no name look like one. So the shard of a writer that exited with 0 can complete
/// the value of the next unnamed job. So can the shard of a writer whose host vanished less than
/// 30 s ago. Name the runs to prevent that.
///
/// ### Capacity
///
/// A put that does not fit fails with a limit error (`errc::limit`, or `LimitError`) that names the
/// volume, and the key keeps its value. Overwriting a key needs room for both the old and the new
/// value. A state dict avoids volumes that are full.
///
/// A replaced value is kept while it is being read. If a put has waited for that room for longer
/// than the `max_hold` setting, the old value is dropped, and its readers start again on the new
/// one. A writer that freezes during a put keeps its part of the memory, but after `max_hold` that
/// part no longer counts against other puts.
///
/// A volume allocates memory as it needs it, and keeps freed memory for later puts, up to its
/// capacity. Beyond that, its emptiest segments return their free pages to the system. Values of
/// very mixed sizes can still make it take about a third more than its capacity. With verbs, those
/// pages stay pinned until their whole segment is empty.
///
/// Each value needs about 4 KiB of bookkeeping, however small it is. So a volume keeps at most one
/// value for each 4 KiB of its capacity, or 4,096 values if that is more. Put small tensors
/// together in a state dict.
///
/// ### Lost volumes
///
/// Operations on the keys of a lost volume, and on state dicts of which it held a part, fail with a
/// peer-lost error (`errc::peer_lost`, or `PeerLostError`) that names the volume. Other keys still
/// work, and new state dicts avoid the lost volume. `keys` fails too, unless `skip_lost` is set.
/// After the volume's rank has been respawned, open the store again to get an empty volume in its
/// place.

#include <map>
#include <memory>

#include "shardwire/base/async/future.hpp"
#include "shardwire/net/peer.hpp"
#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire {

class service_host;
class service_ref;

/// Tells a client where to find one volume. It is a plain value that keeps nothing alive.
struct volume_handle {
  /// The address of the volume's runtime.
  peer_id owner;
  /// A random number that is new for every volume.
  uint64_t id = 0;

  /// Whether this handle has no owner, and only keeps the place of a volume that is known to be
  /// lost. It does not contact the volume.
  bool is_lost() const { return owner.incarnation == 0; }

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.owner, self.id); }
};

/// Tells a client where to find a store. It is a plain value that keeps nothing alive: send it in a
/// CAF message, to a mesh's endpoint, or as bytes.
struct store_handle {
  /// The store's volumes. Their order decides each key's home, so all clients need the same list.
  std::vector<volume_handle> volumes;

  /// Reads the result of `to_bytes`. Fails with `errc::invalid_argument` if the bytes are damaged
  /// or are something else, and with `errc::protocol` if they are in another release's format.
  static expected<store_handle> from_bytes(std::string_view bytes);

  /// The handle as bytes, with a format version and a checksum.
  std::string to_bytes() const;

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.volumes); }
};

/// Keeps some of a store's values in this process's memory. Make one with
/// `runtime_ref::make_volume`, or one on each rank of a mesh with `spawn_store`. Copies refer to
/// the same volume, which closes when the last copy is destroyed. Any thread or actor may call it,
/// also at the same time, and no method blocks.
class store_volume {
public:
  /// The handle to list in a `store_handle`.
  const volume_handle& handle() const;

  /// Closes the volume, for all copies, and loses its values. The future completes when the volume
  /// has ended.
  future<void> close() const;

  /// Internal. For `actor_of` in "shardwire/services/messages.hpp".
  service_ref& service() const;

private:
  friend class runtime_ref;
  struct state;

  explicit store_volume(std::shared_ptr<state> made) : state_(std::move(made)) {}

  static expected<store_volume> make(service_host& host, int64_t capacity);

  std::shared_ptr<state> state_;
};

/// Options of the store's puts.
struct put_options {
  /// How many puts make up the value, which appears when the last has finished. More than 1 needs a
  /// `version`.
  int64_t writers = 1;
  /// Tells these writers' shards from those of another value, and is stored with the value. It must
  /// be above the key's version, with the exceptions that the overview lists. By default the value
  /// has no version, and replaces any other.
  std::optional<int64_t> version;
  /// Globs of the whole tensors that other writers put too, with the same values.
  std::vector<std::string> replicated;
  /// The time allowed for the put. The default is `settings::timeout`.
  std::optional<duration> timeout;
  /// Nothing is read until the work that is queued on this stream has finished.
  gpu_stream stream;
  /// The name of the run that this put belongs to. The default is the run that `current_run` gives.
  std::string run;
};

/// Options of the store's gets.
struct get_options {
  /// The time allowed for the get. The default is `settings::timeout`.
  std::optional<duration> timeout;
  /// Nothing is written until the work that is queued on this stream has finished.
  gpu_stream stream;
  /// Whether to read into new host memory first, so that a failed read leaves the destination as it
  /// was. It costs one more copy.
  bool stage = false;
};

/// One value of `store::put_batch`.
struct put_request {
  /// The value's key, which must not be empty.
  std::string key;
  /// The value's tensors, or this writer's shards of them. For `store::get` to read a single
  /// tensor, its name must be the key.
  weights tensors;
  /// Whether the tensors are spread over all volumes. Otherwise they are stored at the key's home.
  bool is_spread = false;
  /// A short text that is stored with the value, and comes back as `stored_value::format`.
  std::string format;
  /// This writer's replicas of shards that other writers put. They are compared with those by
  /// digests, and are not sent. One that is not exactly another writer's shard is an `errc::plan`.
  weights replicas;
  /// Named texts that must be equal for all writers that give them, or the last put fails with
  /// `errc::mismatch`. They are not stored.
  std::map<std::string, std::string> agreed;
};

/// A range of indices in one dimension, by default all of them. As in a Python slice, negative
/// numbers count from the end, and both numbers are clamped to the dimension's size.
struct index_range {
  /// The first index.
  int64_t begin = 0;
  /// The index after the last.
  int64_t end = INT64_MAX;
};

/// One value of `store::get_batch`. Each stored tensor must be in `into`, or match `fetch` or
/// `ignore`. Otherwise the get fails with `errc::plan`.
struct get_request {
  /// The value's key.
  std::string key;
  /// The destinations to fill, in any sharding, strides and castable dtype.
  weights into;
  /// Globs of further tensors, which come whole and in new host memory, in `stored_value::fetched`.
  std::vector<std::string> fetch;
  /// Globs of the stored tensors that are not to be read.
  std::vector<std::string> ignore;
  /// For a single tensor, ranges in its first dimensions. Only that part is fetched, or fills
  /// `into`, which must then have the part's shape.
  std::vector<index_range> slice;
};

/// What a get gives for one key.
struct stored_value {
  /// The tensors that came in new host memory, by name. Each view owns its memory.
  std::map<std::string, view> fetched;
  /// The version with which the value was put, if it had one.
  std::optional<int64_t> version;
  /// The value's `put_request::format`. If its writers gave different texts, each is on a line of
  /// its own.
  std::string format;
};

/// How full one volume is.
struct volume_usage {
  /// The volume's capacity, in bytes.
  int64_t capacity = 0;
  /// The bytes in use, including unfinished puts and replaced values that are still being read.
  int64_t used_bytes = 0;
  /// How many keys have this volume as their home.
  int64_t keys = 0;

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.capacity, self.used_bytes, self.keys); }
};

/// A client of a store. Make one with `runtime_ref::open_store`. Copies refer to the same client,
/// which closes when the last copy is destroyed and its operations have ended.
///
/// Any thread or actor may call it, also at the same time. The work runs on the client's own
/// thread, so no method waits for it. Operations that overlap in time may take effect in any order.
/// Every view must have an `owner`. A timeout defaults to `settings::timeout`, and gives
/// `errc::deadline`. An operation that needs a lost volume fails with `errc::peer_lost`.
class store {
public:
  /// The handle with which other processes open this store.
  const store_handle& handle() const;

  /// The index in `store_handle::volumes` of the key's home. The key need not exist.
  size_t home_of(std::string_view key) const;

  /// Stores a copy of `tensor` under `key`, in place of any earlier value. The tensor may change
  /// once the future completes.
  ///
  /// Fails with `errc::limit` if the volume is full, with `errc::version_gone` if the key has a
  /// later version, and with `errc::invalid_argument` if the key is empty or the options contradict
  /// each other. If the put is interrupted in its last step, the error says that the key may have
  /// either value.
  future<void> put(const std::string& key, const view& tensor, const put_options& = {}) const;

  /// Works like `put` for several named tensors or shards, and spreads them over all volumes. With
  /// several writers, the future completes when this writer's shards are stored, and does not wait
  /// for the others.
  ///
  /// The put that completes the value also fails with `errc::plan` if the shards leave a gap, and
  /// with `errc::mismatch` if replicas differ.
  future<void> put_state_dict(const std::string& key, weights tensors,
                              const put_options& = {}) const;

  /// Gives the tensor under `key` in new host memory, or only the part that `slice` selects in its
  /// first dimensions. Fails with `errc::not_found` if the key has no value, and with
  /// `errc::invalid_argument` if the value is a state dict or `slice` has too many dimensions.
  future<view> get(const std::string& key, std::vector<index_range> slice = {},
                   const get_options& = {}) const;

  /// Fills `into` from the tensor under `key`. Fails with `errc::not_found` if the key has no
  /// value, and with `errc::plan` if the shapes differ or the dtype cannot be cast. After an error,
  /// `into` may be partly written, unless `get_options::stage` is set.
  future<void> get_into(const std::string& key, const view& into, const get_options& = {}) const;

  /// Fills `into` from the state dict under `key`. If `into` is empty, it gives every tensor in
  /// `stored_value::fetched` instead. It fails as `get_into` does, and with `errc::plan` if either
  /// side has a tensor that the other lacks. To leave tensors out, use `get_batch`.
  future<stored_value> get_state_dict(const std::string& key, weights into = {},
                                      const get_options& = {}) const;

  /// Puts several values, in a few messages for each volume. Each key succeeds or fails on its own.
  /// The future completes when all have ended, and gives the first error if there is one. A
  /// repeated key is an `errc::invalid_argument`, and nothing is then put.
  future<void> put_batch(const std::vector<put_request>& all, const put_options& = {}) const;

  /// Gets several values, in a few messages for each volume, and gives them in the order of `all`.
  /// The future completes when all keys have ended, and gives the first error if there is one.
  future<std::vector<stored_value>> get_batch(const std::vector<get_request>& all,
                                              const get_options& = {}) const;

  /// Deletes the keys, and their shards that are waiting for other writers. Gives how many of the
  /// keys had a value.
  future<int64_t> erase(const std::vector<std::string>& keys,
                        std::optional<duration> timeout = {}) const;

  /// Gives whether the key has a value. Shards that are waiting for other writers do not count.
  future<bool> exists(const std::string& key, std::optional<duration> timeout = {}) const;

  /// Gives the keys that begin with `prefix`, sorted. With `skip_lost`, it leaves out the keys of
  /// lost volumes and does not fail.
  future<std::vector<std::string>> keys(const std::string& prefix = {}, bool skip_lost = false,
                                        std::optional<duration> timeout = {}) const;

  /// Gives each volume's usage, or the reason why it did not answer, in the order of the handle.
  future<std::vector<expected<volume_usage>>> usage(std::optional<duration> timeout = {}) const;

  /// Marks this client as a writer that has failed, although its process goes on. When the client
  /// closes, its shards that are waiting for other writers are dropped, as they would be if the
  /// process exited with a failure.
  void disown_waiting_shards() const;

private:
  friend class runtime_ref;
  struct state;

  explicit store(std::shared_ptr<state> made) : state_(std::move(made)) {}

  static expected<store> open(service_host& host, store_handle volumes);

  std::shared_ptr<state> state_;
};

} // namespace shardwire
