#pragma once

#include <list>

#include "shardwire/base/system/timeline.hpp"
#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/transport/memory/page_probe.hpp"

namespace shardwire {

/// One posted batch. It groups the pieces by peer, tries the back ends in order for each group, and
/// retries what may be retried (router.hpp has the rules). It reports once every transfer has let
/// go of the caller's memory. Lives on the loop.
class operation : public std::enable_shared_from_this<operation> {
public:
  operation(engine_core& core, std::shared_ptr<batch::content> work, bool is_part)
      : core_(core), batch_(std::move(work)), is_part_(is_part) {}

  /// From any thread.
  static future<transfer_report> post(engine_core& core, std::shared_ptr<batch::content> work,
                                      const transfer_options& options, bool is_part = false);

  /// For a chunk of a staged transfer, whose own operation has the deadline and the stream.
  /// It runs on the loop, so items on GPUs come with their contexts.
  static future<transfer_report> post_part(engine_core& core, direction way,
                                           std::span<const transfer_item> items,
                                           std::shared_ptr<transfer_progress> progress,
                                           std::span<const cuda::context> homes = {});

  bool involves(uint64_t incarnation) const;

  /// The first failure counts.
  void abort(error reason);

private:
  /// Pieces for one peer that have not found their channel yet.
  struct leg {
    std::vector<transfer_piece*> pieces;
    size_t backend = 0;
    int failures = 0;
    error passed_over; ///< Why the last back end was not used.
    std::string why_no_rdma;
    bool has_checked_pins = false;
    route_memo* memo = nullptr; ///< That of the group which they are from, if it may have one.

    bool is_whole_group() const { return memo != nullptr && memo->pieces == pieces.size(); }
    const peer_id& peer() const { return pieces.front()->remote.owner(); }
  };

  struct running {
    std::shared_ptr<transfer> work;
    std::shared_ptr<channel> path;
    leg origin;
    page_probe probe;
    moment started = now();
  };

  struct staged {
    future<transfer_report> result;
    leg origin;
    bool is_at_owner = false;
  };

  /// Wraps the next step of a leg, which is skipped if the operation has failed by then.
  template <class T, class Step>
  callback<T> resume(leg waiting, const Step& step);

  /// Goes on with a leg once `step` has succeeded, on whichever thread that ends.
  void continue_after(const future<void>& step, leg waiting, const std::function<void(leg)>& next);

  void start(const transfer_options& options);
  void begin_when_ready();
  void begin();
  bool overlaps_itself(const transfer_piece& piece) const;
  void route(leg next);
  void pass_over(leg next, error reason);
  void use_channel(leg next, const std::shared_ptr<channel>& path);
  void fence_then_route(leg next);
  void launch(leg next, const std::shared_ptr<channel>& path);
  /// Fails if the channel cannot move the piece. False if it can once the local side is staged.
  expected<bool> can_move(const transfer_piece& piece, size_t backend, const channel& path) const;
  void stage(leg next, bool is_at_owner);
  void staging_ended(std::list<staged>::iterator entry, const expected<transfer_report>& outcome);
  void finish_leg(leg done);
  bool can_probe(const transfer_piece& piece) const;
  void unpin(transfer_piece*& piece);
  /// Lets go of the pins of earlier posts whose pages can be neither proved nor probed.
  void drop_doubtful_pins(leg& next);
  /// The same for GPU memory, about which it asks the driver. False if the leg has none.
  bool check_gpu_pins_then_route(leg& next);
  bool pin_from_cache(leg& next);
  /// Repeats the pieces that went to former pages, through new registrations.
  void read_again(leg done, const page_probe::findings& found);
  void register_then_route(leg next);
  void transfer_ended(std::list<running>::iterator entry, const expected<void>& outcome,
                      next_step next);
  /// Asks the owner about a leg's buffers. If all live, the leg fails with `otherwise`, if that is
  /// set.
  template <class... Ts>
  void ask_owner(leg about, service_request question, const std::optional<error>& otherwise,
                 const Ts&... more);
  /// Adds a span to the peer's track, if the transfer is traced.
  void trace(const leg& about, std::string name, moment start, timeline::details more = {}) const;
  bool is_traced() const { return progress_ && progress_->trace; }
  void notify_owners(uint64_t tag);
  void fail_leg(const leg& failed, error reason);
  /// Names the leg that is behind, or else the first.
  void fail_overdue(error reason);
  void finish_if_quiet();

  engine_core& core_;
  std::shared_ptr<batch::content> batch_;
  std::list<transfer_piece> own_pieces_; ///< Copies of the batch's, with other pins.
  int64_t last_old_region_ = 0;          ///< Later ones were made during this operation.
  bool is_part_;
  promise<transfer_report> result_;
  std::vector<future<void>> awaited_; ///< Before it begins.
  bool has_begun_ = false;
  timer deadline_;
  std::list<running> running_;
  std::list<staged> staged_;
  std::list<leg> waiting_;
  std::optional<uint64_t> notification_;
  std::shared_ptr<transfer_progress> progress_;
  std::optional<error> failure_;
  transfer_report report_;
};

} // namespace shardwire
