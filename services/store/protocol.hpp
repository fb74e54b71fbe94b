#pragma once

// The store's messages. A key's home keeps the key's record in its `directory`. The tensors' bytes
// are in blobs, in the `blob_store` of that volume or of others. Clients talk only to homes, and
// read and write the blobs one-sidedly.
//
// A put reserves blobs, writes them, and has the home swap the record. A blob is never written
// again and has a buffer of its own, so the generation check of an ordinary read proves that a
// reader got one value. Blobs end with their home, since nobody else knows of them.

#include <variant>

#include "shardwire/actors/store.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/services/run.hpp"
#include "shardwire/tensor/kernels/digest.hpp"

namespace shardwire::storage {

struct place {
  int64_t number = 0; ///< In its store.
  volume_handle volume;

  static void fields(auto& self, auto& visit) { visit(self.number, self.volume); }
};

struct empty_tensor {
  std::string name;
  dtype type = dtype::u8;
  dims shape;

  static void fields(auto& self, auto& visit) { visit(self.name, self.type, self.shape); }
};

/// One writer's tensors, as an encoded catalog of dense buffers.
struct contents {
  std::string names; ///< In a record, empty if they are those of the share before.
  std::string entries;
  std::vector<empty_tensor> empties; ///< Which a catalog leaves out.

  static void fields(auto& self, auto& visit) { visit(self.names, self.entries, self.empties); }
};

struct blob {
  place where;
  std::string memory; ///< Its handle.

  static void fields(auto& self, auto& visit) { visit(self.where, self.memory); }
};

/// Where a catalog's buffers are.
struct storage_map {
  std::vector<blob> blobs;
  std::vector<uint32_t> blob_of;
  dims position_of;

  static void fields(auto& self, auto& visit) { visit(self.blobs, self.blob_of, self.position_of); }
};

struct share {
  contents tensors;
  storage_map map;

  static void fields(auto& self, auto& visit) { visit(self.tensors, self.map); }
};

struct record {
  uint64_t id = 0;
  std::optional<int64_t> version;
  std::string format;
  std::vector<share> shares;

  static void fields(auto& self, auto& visit) {
    visit(self.id, self.version, self.format, self.shares);
  }
};

struct key_list {
  std::vector<std::string> keys;

  static void fields(auto& self, auto& visit) { visit(self.keys); }
};

struct digest_list {
  std::vector<digest> values;

  static void fields(auto& self, auto& visit) { visit(self.values); }
};

/// Two handles of the same memory.
struct reserved_blob {
  std::string writable;
  std::string readable;

  static void fields(auto& self, auto& visit) { visit(self.writable, self.readable); }
};

/// A message that gets no answer.
template <class Tag>
struct notice {
  uint64_t id = 0;

  static void fields(auto& self, auto& visit) { visit(self.id); }
};

template <class Tag, class Reply = void>
struct about_id {
  using reply = Reply;

  uint64_t id = 0;

  static void fields(auto& self, auto& visit) { visit(self.id); }
};

template <class Tag, class Reply>
struct about_key {
  using reply = Reply;

  std::string key;

  static void fields(auto& self, auto& visit) { visit(self.key); }
};

// From a client to a home.

struct begin_put {
  using reply = storage_map; ///< Writable.

  uint64_t id = 0;
  std::string key;
  std::string format;
  std::optional<int64_t> version;
  int64_t writers = 1;
  contents tensors;
  dims sizes;                ///< Of the buffers.
  std::vector<place> places; ///< Where they may go, beginning with the home.
  int64_t timeout = 0;       ///< Nanoseconds, after which a frozen writer's room is taken back.
  std::map<std::string, std::string> agreed;
  uint64_t client = 0;
  run_id run;
  int64_t run_age = 0; ///< Nanoseconds since the writer became a part of that run.

  static void fields(auto& self, auto& visit) {
    visit(self.id, self.key, self.format, self.version, self.writers, self.tensors, self.sizes,
          self.places, self.timeout, self.agreed, self.client, self.run, self.run_age);
  }
};

/// A box of `put_request::replicas`.
struct unstored_replica {
  std::string name;
  dims offset;
  dims shape;
  digest sum = 0;

  static void fields(auto& self, auto& visit) {
    visit(self.name, self.offset, self.shape, self.sum);
  }
};

struct commit_put {
  /// False if the exit line has broken. The put then stays open, to be committed with a new one.
  using reply = bool;

  uint64_t id = 0;
  uint64_t exit_line = 0; ///< Of one of several writers.
  std::vector<unstored_replica> replicas;

  static void fields(auto& self, auto& visit) { visit(self.id, self.exit_line, self.replicas); }
};

/// The record's blobs stay until `let_go`, unless it is replaced and they are long in the way.
struct look_up {
  using reply = record;

  uint64_t id = 0;
  std::string key;

  static void fields(auto& self, auto& visit) { visit(self.id, self.key); }
};

/// Ends a look-up, or a put that was not committed.
using let_go = notice<struct let_go_tag>;
/// Drops this client's shares that wait for other writers'.
using withdraw = about_id<struct withdraw_tag>;
using erase_key = about_key<struct erase_key_tag, bool>;
using has_key = about_key<struct has_key_tag, bool>;
using list_keys = about_key<struct list_keys_tag, key_list>;
using ask_usage = about_id<struct ask_usage_tag, volume_usage>;

// From a home to a blob store.

struct reserve {
  using reply = reserved_blob;

  uint64_t id = 0;
  int64_t bytes = 0;
  volume_handle home;

  static void fields(auto& self, auto& visit) { visit(self.id, self.bytes, self.home); }
};

/// Ends the writer's access while that is awake to confirm it.
using seal = notice<struct seal_tag>;
/// Only readers that began earlier still need the blob.
using retire = notice<struct retire_tag>;
using free_blob = about_id<struct free_blob_tag>;

struct digest_boxes {
  using reply = digest_list;

  struct stored_box {
    geometry memory; ///< Within the blob.
    dims global_shape;
    dims offset;

    static void fields(auto& self, auto& visit) {
      visit(self.memory, self.global_shape, self.offset);
    }
  };

  uint64_t blob = 0;
  std::vector<stored_box> boxes;

  static void fields(auto& self, auto& visit) { visit(self.blob, self.boxes); }
};

/// From a blob store to a home. It is never answered, and so fails when the home is lost.
using await_end = about_id<struct await_end_tag>;

using request =
    std::variant<begin_put, commit_put, look_up, let_go, withdraw, erase_key, has_key, list_keys,
                 ask_usage, reserve, seal, retire, free_blob, digest_boxes, await_end>;

std::string actor_name(const volume_handle& volume);

/// Whether the error means that a volume or its memory cannot be had.
bool is_loss(const error& failure);

/// The same error with the volume's name, unless it has one.
error at_volume(const place& where, error failure);

} // namespace shardwire::storage
