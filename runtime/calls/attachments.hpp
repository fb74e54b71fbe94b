#pragma once

// Tensors that go with a call or its answer. The message has only their label, and its receiver
// reads them one-sidedly.

#include "shardwire/runtime/mesh/mesh_host.hpp"
#include "shardwire/runtime/runtime.hpp"

namespace shardwire {

class block_pool;

struct message {
  json value;
  std::vector<view> tensors;
};

/// Copies of some tensors, which are open to peers while any copy of this lives.
struct attachment {
  json label;
  std::vector<buffer> blocks;

  /// To an object. An empty attachment leaves any value as it is.
  void attach_to(json& value) const;
};

/// Tells the attachment of a value from every other. It is 0 for a value that has none.
int64_t attachment_id(const json& value);

/// The size of the tensors that go with a value.
int64_t attachment_bytes(const json& value);

/// The place where a rank leaves its constructors' attachments for its later lives.
struct attachment_cache {
  peer_id keeper;
  int64_t rank = 0;
};

/// Thread-safe. It ends with its runtime.
class attachment_service final : public mesh_host::component,
                                 public std::enable_shared_from_this<attachment_service> {
public:
  /// With `may_listen_widely`, attachments for other hosts get an address of their own if the
  /// runtime listens on loopback.
  static expected<std::shared_ptr<attachment_service>> open(const runtime_ref& wire,
                                                            bool may_listen_widely);

  /// Blocks until they are copied.
  expected<attachment> pack(const std::vector<std::pair<view, gpu_stream>>& tensors,
                            bool is_for_other_hosts);

  /// For an answer, whose sender cannot know when it has been read. Keeps the attachment until its
  /// receiver says so or is lost, or the configured timeout has passed, and gives one with the
  /// label for that.
  attachment hold_for_pickup(const attachment& packed, uint64_t receiver);

  /// Reads the attachment of a value that has one. Tensors from a GPU land on `gpu`, or with -1 on
  /// the GPU of the same number, or else in host memory.
  future<message> unpack(expected<json> value, int gpu = -1);

  /// Like `unpack`, for a constructor. It leaves a copy with the keeper, and a rank that was
  /// started again reads that copy, since the sender may have gone. It blocks.
  expected<message> unpack_and_cache(const json& value, int gpu, const attachment_cache& cache,
                                     bool is_restarted);

  /// For a constructor that failed. The keeper sees by itself when an actor is stopped.
  void uncache(const json& value, const attachment_cache& cache);

  void begin_closing() override {}
  void finish_closing() override;

private:
  struct held_answer {
    attachment packed;
    uint64_t receiver = 0;
    timer deadline;
  };

  attachment_service(runtime_ref wire, const mesh_host& host, bool may_listen_widely);

  expected<buffer> expose(const view& block, bool is_for_other_hosts);

  expected<future<message>> fetch(json value, int gpu);

  /// Frees the pools of host memory once no attachment has come or gone for a while.
  void rest_later();

  runtime_ref wire_;
  std::shared_ptr<rpc_endpoint> calls_;
  settings options_;
  bool may_listen_widely_;
  std::shared_ptr<block_pool> gpu_blocks_; ///< These two hold what is sent.
  std::shared_ptr<block_pool> host_blocks_;
  std::shared_ptr<block_pool> landings_;
  /// It listens on every address, and starts with the first attachment that needs it.
  std::shared_ptr<engine> outward_;
  std::mutex outward_mutex_;
  /// Since allocating on a GPU blocks. Empty once closed.
  std::unique_ptr<worker_pool> allocator_ = std::make_unique<worker_pool>(1);
  std::mutex allocator_mutex_;
  /// For the loop alone.
  std::map<uint64_t, held_answer> held_;
  timer rest_;
  bool is_closed_ = false;
};

} // namespace shardwire
