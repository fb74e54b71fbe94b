#pragma once

#include <list>

#include "shardwire/transport/engine.hpp"
#include "shardwire/transport/engine_core.hpp"

namespace shardwire {

/// One posted batch. It finds each piece a channel, retries what may be retried, and reports once
/// every transfer has let go of the caller's memory. Lives on the loop.
class operation : public std::enable_shared_from_this<operation> {
public:
  operation(engine_core& core, std::shared_ptr<batch::content> work,
            promise<transfer_report> result)
      : core_(core), batch_(std::move(work)), result_(std::move(result)) {}

  void start(const transfer_options& options);

  /// The first failure counts.
  void abort(error reason);

private:
  /// Pieces for one peer that have not found their channel yet.
  struct leg {
    std::vector<transfer_piece*> pieces;
    size_t backend = 0;
    int failures = 0;
    error passed_over; ///< Why the last back end was not used.

    const peer_id& peer() const { return pieces.front()->remote.owner(); }
  };

  struct running {
    std::shared_ptr<transfer> work;
    std::shared_ptr<channel> path;
    leg origin;
  };

  /// Wraps the next step of a leg, which is skipped if the operation has failed by then.
  template <class T, class Step>
  callback<T> resume(leg waiting, Step step);

  void begin();
  bool overlaps_itself(const transfer_piece& piece) const;
  void route(leg next);
  void pass_over(leg next, error reason);
  void use_channel(leg next, const std::shared_ptr<channel>& path);
  void fence_then_route(leg next);
  void launch(leg next, const std::shared_ptr<channel>& path);
  bool pin_from_cache(const leg& next);
  void register_then_route(leg next);
  void transfer_ended(std::list<running>::iterator entry, const expected<void>& outcome,
                      next_step next);
  /// Asks the owner about a leg's buffers. If all live, the leg fails with `otherwise`, if that is
  /// set.
  template <class... Ts>
  void ask_owner(leg about, control_type question, const std::optional<error>& otherwise,
                 const Ts&... more);
  void notify_owners(uint64_t tag);
  void fail_leg(const leg& failed, error reason);
  void finish_if_quiet();

  engine_core& core_;
  std::shared_ptr<batch::content> batch_;
  promise<transfer_report> result_;
  timer deadline_;
  std::list<running> running_;
  std::list<leg> waiting_;
  std::optional<uint64_t> notification_;
  std::optional<error> failure_;
  transfer_report report_;
};

} // namespace shardwire
