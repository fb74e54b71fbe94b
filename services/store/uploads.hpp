#pragma once

#include "shardwire/services/store/switchboard.hpp"

namespace shardwire::storage {

/// A blob in some volume, which is freed with this.
class owned_blob {
public:
  owned_blob(switchboard& lines, volume_handle volume);
  owned_blob(const owned_blob&) = delete;
  ~owned_blob();

  void seal_it() const { lines_.tell(volume_, seal{id}); }
  void retire_it() const { lines_.tell(volume_, retire{id}); }

  const uint64_t id;

private:
  switchboard& lines_;
  volume_handle volume_;
};

using blob_list = std::vector<std::unique_ptr<owned_blob>>;

/// A home's puts from their beginning to their commit.
class uploads {
public:
  struct upload {
    switchboard::caller from;
    begin_put asked;
    moment deadline;
    volume_handle home;
    storage_map readable;
    storage_map writable;
    blob_list blobs;
    size_t unanswered = 0;
    uint64_t attempt = 0;
    moment begun;
    moment run_began; ///< For its writer.
    // From the commit on:
    uint64_t exit_line = 0;
    std::vector<unstored_replica> replicas;
    std::optional<moment> writer_ended;
  };

  uploads(mailbox& box, switchboard& lines) : box_(box), lines_(lines) {}

  /// Answers once every volume has made room.
  void begin(const switchboard::caller& from, begin_put asked, moment run_began);

  /// Ends it. Nothing if it had ended already, or has no room yet.
  std::optional<upload> take(uint64_t id);

  void forget(line_id line);
  void advance();

private:
  void place_blobs(upload& one);
  void hear(uint64_t id, uint64_t attempt, size_t index, const expected<reserve::reply>& room);

  mailbox& box_;
  switchboard& lines_;
  std::unordered_map<uint64_t, upload> open_;
  moment next_deadline_ = moment::max();
  size_t turn_ = 0;
};

} // namespace shardwire::storage
