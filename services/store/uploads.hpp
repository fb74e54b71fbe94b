#pragma once

#include "shardwire/services/store/volume_clients.hpp"

namespace shardwire::storage {

/// A blob in some volume, which is freed with this.
class owned_blob {
public:
  owned_blob(volume_clients& volumes, volume_handle volume);
  owned_blob(const owned_blob&) = delete;
  ~owned_blob();

  void seal_it() const { volumes_.tell(volume_, seal{id}); }
  void retire_it() const { volumes_.tell(volume_, retire{id}); }

  const uint64_t id;

private:
  volume_clients& volumes_;
  volume_handle volume_;
};

using blob_list = std::vector<std::unique_ptr<owned_blob>>;

/// A home's puts from their beginning to their commit. It lives in the volume's actor.
class uploads {
public:
  struct upload {
    begin_put asked;
    storage_map readable;
    blob_list blobs;
    moment begun;
    moment run_began; ///< For its writer.
    // From the commit on:
    uint64_t exit_line = 0;
    std::vector<unstored_replica> replicas;
    std::optional<moment> writer_ended;
  };

  explicit uploads(volume_clients& volumes) : volumes_(volumes) {}

  /// Gives the writable blobs once every volume has made room.
  future<storage_map> begin(client_id writer, begin_put asked, moment run_began);

  /// Ends it. Nothing if it had ended already, or has no room yet.
  std::optional<upload> take(uint64_t id);

  void forget(client_id writer);

private:
  struct open_put {
    client_id writer = 0;
    std::shared_ptr<upload> state;
    future<storage_map> room;
    timer deadline; ///< When a frozen writer's room is taken back.
  };

  storage_map place_blobs(const begin_put& asked, dims& ends);
  future<storage_map> make_room(std::shared_ptr<upload> one);
  void end(uint64_t id, const error& reason);

  volume_clients& volumes_;
  std::unordered_map<uint64_t, open_put> open_;
  size_t turn_ = 0;
};

} // namespace shardwire::storage
