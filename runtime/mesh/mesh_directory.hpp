#pragma once

#include <list>

#include "shardwire/base/system/log.hpp"
#include "shardwire/runtime/calls/rpc_endpoint.hpp"
#include "shardwire/runtime/keeper/protocol.hpp"

namespace shardwire {

/// Such as "rank 3 (dp=1,tp=1)", or "rank 3" in a mesh of one dimension.
std::string rank_name(const mesh_shape& shape, int64_t rank);

/// One process's view of one mesh, which it keeps current by watching the keepers. Thread-safe,
/// except where it says otherwise.
class mesh_directory : public std::enable_shared_from_this<mesh_directory> {
public:
  using listener = std::function<void(const rank_state&)>;

  /// Gives nothing for as long as it has to wait.
  using condition = std::function<std::optional<expected<void>>()>;

  mesh_directory(std::shared_ptr<rpc_endpoint> through, std::shared_ptr<logger> logs,
                 mesh_record about, duration patience);

  const std::shared_ptr<rpc_endpoint> calls;
  const std::shared_ptr<logger> log;
  const mesh_record record;
  const duration frozen_after;
  /// Set in the launcher, once the mesh has ended and its last line has been handed over.
  const promise<void> output_ended;

  /// Asks the keepers of those ranks what is true now. It never fails for a keeper that is lost.
  future<void> refresh(const dims& ranks);

  /// On the loop: runs tasks in order, each after a `refresh` if one of its ranks seems absent.
  void in_turn(const dims& ranks, task work);

  /// Watches each process itself, if there are no keepers to do so.
  void watch_processes();

  rank_state state(int64_t rank) const;

  /// Takes what another process knew, where that is newer.
  void learn(int64_t rank, int64_t generation, const peer_id& address);

  void listen(listener changed);

  /// Tests the condition on the loop, at every change. When time is up, `late` gives the result.
  future<void> when(condition is_met, duration timeout, std::function<expected<void>()> late);

  /// These are for the loop alone.
  expected<peer_id> address_of(int64_t rank) const;
  bool is_over() const {
    return !record.keepers.empty() && losses_.size() == record.keepers.size();
  }

  /// Names the rank in an error. A lost connection waits a moment for the keeper to say why.
  void explain(int64_t rank, const peer_id& address, error failure,
               std::function<void(error)> done);

  /// Why a rank cannot be called.
  error absence(const rank_state& known) const;

  /// On the loop. Done when the ranks have received the broadcasts that they have not answered.
  future<call_results> confirm_broadcasts();

  /// On the loop. Tells the log and the listeners, and keeps the failure for
  /// `with_failed_broadcast`.
  void note_failed_broadcast(const std::string& actor, int64_t rank, const error& failure);

  /// On the loop. Gives a call's result, or once the failure of an earlier broadcast to that actor.
  expected<json> with_failed_broadcast(const std::string& actor, int64_t rank,
                                       expected<json> result);

  /// For actors that were ended on purpose. An empty name stands for all.
  void forget_failed_broadcasts(const std::string& actor, const dims& ranks);

  void close();

  /// What `choose` goes by.
  struct load {
    int64_t open = 0;
    int64_t of_others = 0;
    std::chrono::steady_clock::time_point reported;
    uint64_t last_turn = 0;
  };

  std::map<std::string, std::map<int64_t, load>> loads;
  uint64_t turns = 0;
  std::map<int64_t, int64_t> open_broadcasts; ///< By rank.

private:
  struct waiter {
    condition is_met;
    promise<void> result;
    timer deadline;
  };

  struct turn {
    task work;
    bool is_due = false;
    timer patience;
  };

  /// Watching begins with the first use, so that a large mesh has no idle connections.
  void watch_keepers();
  future<json> ask_states(size_t keeper, int64_t version);
  void take_turns();
  void poll(size_t keeper, int64_t version);
  void lose(size_t keeper, const error& reason);
  void update(const rank_state& news);
  void wake_waiters();

  mutable std::mutex mutex_;
  std::vector<rank_state> states_;
  std::vector<listener> listeners_;
  std::list<waiter> waiters_;
  std::map<size_t, error> losses_;
  /// By actor and rank, the first that no call has reported.
  std::map<std::pair<std::string, int64_t>, error> failed_broadcasts_;
  std::map<size_t, timer> retries_;
  std::list<std::shared_ptr<turn>> queue_;
  std::vector<int64_t> versions_; ///< The latest heard from each keeper.
  std::atomic<bool> is_watching_keepers_ = false;
  bool is_watching_processes_ = false;
  bool is_closed_ = false;
};

} // namespace shardwire
