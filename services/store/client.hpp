#pragma once

#include <set>

#include "shardwire/services/store/switchboard.hpp"

namespace shardwire::storage {

class store_operation;

/// The actor that runs one `store`'s operations.
class client final : public resident {
public:
  client(mailbox& own, std::vector<place> all);

  void start(const std::shared_ptr<store_operation>& one, std::optional<duration> timeout);
  void forget(const std::shared_ptr<store_operation>& one) { operations_.erase(one); }

  /// A function for any thread, that has its argument run in this actor.
  std::function<void(std::function<void()>)> poster();

  /// Since this process began, or for a run that the user named, since this client first saw it.
  duration age_in_run(const std::string& chosen_name);

  line_listener& door() override { return lines; }
  void advance() override;
  void add_figures(sync_figures&) const override {}
  void stop(const error& reason) override;
  bool is_quiet() const override;

  mailbox& box;
  switchboard lines;
  const std::vector<place> places;
  const uint64_t id;
  /// Homes where its shares may be waiting for other writers'.
  std::set<size_t> homes_with_shares;
  bool withdraws_at_end = false;

private:
  struct inbox {
    std::mutex mutex;
    std::vector<std::function<void()>> tasks;
  };

  std::shared_ptr<inbox> posted_ = std::make_shared<inbox>();
  std::set<std::shared_ptr<store_operation>> operations_;
  std::map<std::string, moment> named_runs_;
  std::optional<error> stopped_;
  moment leave_by_;
};

/// One operation on one key or volume. It lives in the client's actor once it has started.
class store_operation : public std::enable_shared_from_this<store_operation> {
public:
  store_operation(size_t volume, std::string key) : volume_(volume), key_(std::move(key)) {}
  virtual ~store_operation() = default;

  /// From any thread. `abort` is what cancelling it leads to.
  future<void> ended() const { return result_.get_future(); }
  void on_cancel(std::function<void(const error&)> handler) {
    result_.on_cancel(std::move(handler));
  }

  void start(client& runner, duration timeout);

  /// Ends it as soon as its memory is quiet.
  void abort(const error& reason);

protected:
  /// A peer's memory to move, by volume.
  struct transfer_list {
    void add(const place& where, transfer_item item);

    std::map<int64_t, std::pair<place, std::vector<transfer_item>>> by_volume;
  };

  using step = std::function<void(const expected<void>&)>;

  virtual void begin() = 0;
  /// Lets go of memory and of what the home keeps for it. It may add to an error.
  virtual void end(expected<void>&) {}

  void finish(expected<void> outcome);

  /// Asks its volume. An error ends the operation.
  template <class Request, class Next>
  void ask(Request asked, Next next) {
    runner_->lines.ask(home().volume, std::move(asked),
                       [self = shared_from_this(), next = std::move(next)](auto answer) {
                         if (!answer)
                           self->finish(unexpected{at_volume(self->home(), answer.error())});
                         else if (!self->is_over_)
                           next(std::move(*answer));
                       });
  }

  /// `next` gets the first error once all have ended, unless the operation was aborted meanwhile.
  void after(std::vector<future<void>> work, step next);
  void transfer(direction way, const transfer_list& items, step next);

  const place& home() const { return runner_->places[volume_]; }

  const size_t volume_;
  const std::string key_;
  client* runner_ = nullptr;
  duration timeout_{};

private:
  promise<void> result_;
  std::vector<future<void>> under_way_;
  std::optional<error> aborted_;
  bool is_over_ = false;
};

} // namespace shardwire::storage
