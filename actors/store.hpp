#pragma once

#include <map>
#include <memory>

#include "shardwire/base/async/future.hpp"
#include "shardwire/net/peer.hpp"
#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire {

class service_host;
class service_ref;

struct volume_handle {
  peer_id owner;
  uint64_t id = 0;

  /// One with no owner keeps the place of a volume that is known to be lost.
  bool is_lost() const { return owner.incarnation == 0; }

  static void fields(auto& self, auto& visit) { visit(self.owner, self.id); }
};

/// Names a store. The volumes' order decides each key's home. It is a plain value: send it to a
/// mesh's endpoint, or as bytes.
struct store_handle {
  std::vector<volume_handle> volumes;

  static expected<store_handle> from_bytes(std::string_view bytes);
  std::string to_bytes() const;

  static void fields(auto& self, auto& visit) { visit(self.volumes); }
};

/// Keeps some of a store's keys in this process's memory. Make one with `runtime.make_volume`, or
/// one on each rank of a mesh with `spawn_store`. Copies share it, and it closes with the last one.
class store_volume {
public:
  const volume_handle& handle() const;

  /// Its keys are then lost.
  future<void> close() const;

  /// For `actor_of` in "shardwire/services/messages.hpp".
  service_ref& service() const;

private:
  friend class runtime_ref;
  struct state;

  explicit store_volume(std::shared_ptr<state> made) : state_(std::move(made)) {}

  static expected<store_volume> make(service_host& host, int64_t capacity);

  std::shared_ptr<state> state_;
};

struct put_options {
  /// How many puts make up the value, which appears when the last is in. Over 1, it needs a
  /// version.
  int64_t writers = 1;
  /// Tells the writers' shards from those of another value. It must be above the key's, or for a
  /// lone writer at least equal, unless this run began after the key got its value.
  std::optional<int64_t> version;
  /// Globs of whole tensors that other writers put too. Values that differ are an `errc::mismatch`.
  std::vector<std::string> replicated;
  std::optional<duration> timeout;
  gpu_stream stream;
  /// Only shards of one run make a value. Empty: the launcher's run, as `current_run` gives it.
  std::string run;
};

struct get_options {
  std::optional<duration> timeout;
  gpu_stream stream;
  /// Reads into new host memory first, so that a failed read leaves the destination as it was.
  bool stage = false;
};

struct put_request {
  std::string key;
  /// A lone tensor goes by the key's name.
  weights tensors;
  /// Whether the tensors go to all volumes, and not only to the key's home.
  bool is_spread = false;
  /// A short text that comes back with the value. Different ones of several writers come back on a
  /// line each.
  std::string format;
  /// Replicas of shards that other writers put. They are compared with those, and not sent.
  weights replicas;
  /// Texts that must be equal for all writers that give them, by name. They are not stored.
  std::map<std::string, std::string> agreed;
};

/// As in a Python slice: negative numbers count from the end, and both are clamped.
struct index_range {
  int64_t begin = 0;
  int64_t end = INT64_MAX;
};

struct get_request {
  std::string key;
  /// These are filled, in any sharding, strides and castable dtype.
  weights into;
  /// Globs of further tensors, which come whole in new host memory.
  std::vector<std::string> fetch;
  /// Globs of the rest. A stored tensor that is in none of the three is an `errc::plan`.
  std::vector<std::string> ignore;
  /// For the first dimensions of a lone tensor: only this part is fetched, or fills `into`.
  std::vector<index_range> slice;
};

struct stored_value {
  std::map<std::string, view> fetched;
  std::optional<int64_t> version;
  std::string format;
};

struct volume_usage {
  int64_t capacity = 0;
  int64_t used_bytes = 0;
  int64_t keys = 0; ///< Whose home it is.

  static void fields(auto& self, auto& visit) { visit(self.capacity, self.used_bytes, self.keys); }
};

/// A process's access to a store. Make one with `runtime.open_store`. Thread-safe. Copies share it.
/// A timeout defaults to `settings::timeout`. Operations that overlap in time have no order.
class store {
public:
  const store_handle& handle() const;

  /// The number of the volume that keeps a key.
  size_t home_of(std::string_view key) const;

  /// The tensor may change once this is done. Readers get all of the old value or all of the new.
  future<void> put(const std::string& key, const view& tensor, const put_options& = {}) const;
  future<void> put_state_dict(const std::string& key, weights tensors,
                              const put_options& = {}) const;

  /// A missing key is an `errc::not_found`. After an error, `into` may be partly written.
  future<view> get(const std::string& key, std::vector<index_range> slice = {},
                   const get_options& = {}) const;
  future<void> get_into(const std::string& key, const view& into, const get_options& = {}) const;

  /// With nothing to fill, it fetches every tensor.
  future<stored_value> get_state_dict(const std::string& key, weights into = {},
                                      const get_options& = {}) const;

  /// Each key on its own, in a few messages for each volume. They end when all keys have, with the
  /// first error.
  future<void> put_batch(const std::vector<put_request>& all, const put_options& = {}) const;
  future<std::vector<stored_value>> get_batch(const std::vector<get_request>& all,
                                              const get_options& = {}) const;

  /// Also drops shards that wait for other writers. Gives how many of the keys existed.
  future<int64_t> erase(const std::vector<std::string>& keys,
                        std::optional<duration> timeout = {}) const;
  future<bool> exists(const std::string& key, std::optional<duration> timeout = {}) const;

  /// Sorted. A lost volume fails it, unless that is to be skipped.
  future<std::vector<std::string>> keys(const std::string& prefix = {}, bool skip_lost = false,
                                        std::optional<duration> timeout = {}) const;

  /// Of each volume, or why it did not answer.
  future<std::vector<expected<volume_usage>>> usage(std::optional<duration> timeout = {}) const;

  /// For a writer that has failed and whose process goes on: its shards that wait for other
  /// writers' then end with this access, as they do when the process exits with a failure.
  void disown_waiting_shards() const;

private:
  friend class runtime_ref;
  struct state;

  explicit store(std::shared_ptr<state> made) : state_(std::move(made)) {}

  static expected<store> open(service_host& host, store_handle volumes);

  std::shared_ptr<state> state_;
};

} // namespace shardwire
