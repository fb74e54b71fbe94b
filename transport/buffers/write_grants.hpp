#pragma once

// One-sided writes need no running owner, so nothing can stop a frozen writer from waking in the
// middle of a copy. So a peer asks for a grant before its first write to a buffer. The owner then
// holds the memory, even after a drop, until the writer acknowledges the revocation, dies (shm), or
// has had its queue pairs destroyed (verbs). Readers take grants too if they map GPU memory or use
// libfabric.
//
// Grants travel on the back end's own connection and not as actor messages, because they must end
// exactly when that connection does. If an engine ends while a shm writer is frozen, it waits for a
// second and then leaks that memory.

#include <list>
#include <unordered_map>

#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/net/control_connection.hpp"

namespace shardwire {

/// The writer's side.
class grant_holder {
public:
  explicit grant_holder(std::shared_ptr<control_connection> control)
      : control_(std::move(control)) {}

  /// Calls `proceed` once every buffer is granted, or ends the transfer. The grants last until the
  /// transfer ends; until then it also keeps `channel`, which owns this object, alive.
  void acquire(const std::shared_ptr<transfer>& work, const std::shared_ptr<void>& channel,
               task proceed);

  /// Ends a transfer if it is still waiting here.
  void abort(transfer& work);
  void close(const error& reason);

  /// False if the message is not one of these, or is unreadable.
  bool receive(const control_message& message);

  /// Hears of each grant that ends. The owner is told once `receipt` is released, on any thread.
  std::function<void(uint64_t generation, const std::shared_ptr<const void>& receipt)> on_release;

private:
  struct grant {
    bool answered = false;
    bool revoked = false;
    errc refusal{};
    int users = 0;
  };

  struct waiter {
    std::shared_ptr<transfer> work;
    task proceed;
  };

  /// False while an answer is missing.
  bool try_to_start(const waiter& one);
  void forget_if_over(uint64_t generation);

  std::shared_ptr<control_connection> control_;
  std::unordered_map<uint64_t, grant> grants_;
  std::list<waiter> waiting_;
};

/// The owner's side. Destroy it only once the writer cannot write, or `keep_forever` first.
class grant_issuer {
public:
  grant_issuer(buffer_table& buffers, std::shared_ptr<control_connection> control)
      : buffers_(buffers), control_(std::move(control)) {}

  bool receive(const control_message& message);
  bool holds(uint64_t generation) const { return held_.contains(generation); }
  void revoke(uint64_t generation);
  void release_all() { held_.clear(); }

  /// Gives whether any is left, which is then on a GPU.
  bool release_host_memory();
  bool has_lent_gpu_memory() const { return has_lent_gpu_memory_; }

  /// For a writer that can neither be stopped nor waited for.
  void keep_forever();

private:
  buffer_table& buffers_;
  std::shared_ptr<control_connection> control_;
  std::unordered_map<uint64_t, std::shared_ptr<const buffer_record>> held_;
  bool has_lent_gpu_memory_ = false;
};

} // namespace shardwire
