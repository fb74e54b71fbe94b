#pragma once

#include "shardwire/services/sync/reader/source.hpp"

namespace shardwire::sync {

/// One request to a source for a version, and what has come of it. It is released when this is
/// destroyed. A group's meeting and a fetch in a swarm take a ticket in the same way.
class lease {
public:
  /// `changed` runs whenever one of the public members has. It must not destroy any lease.
  explicit lease(
      std::shared_ptr<source> to, task changed = [] {});
  lease(const lease&) = delete;
  lease& operator=(const lease&) = delete;
  ~lease();

  source& to() const { return *to_; }

  void ask_for(want wanted);
  void report(group_progress said);

  /// A request about this ticket. It fails as soon as the lease does.
  template <class Request>
  future<typename Request::reply> ask(Request asked) {
    if (failure)
      return failed_future<typename Request::reply>(*failure);
    asked.ticket = id_;
    needs_release_ = needs_release_ || std::is_same_v<Request, join>;
    auto answer = guard(to_->client_->request(std::move(asked)));
    answer.on_done([this](const auto& said) { // The destructor cancels it, so `this` lives.
      if (said)
        note_answer(std::is_same_v<Request, confirm>);
    });
    return answer;
  }

  /// Has the work cancelled if the lease fails.
  template <class T>
  future<T> guard(future<T> work) {
    return work_.add(std::move(work));
  }

  /// Unless the reader has been stuck since `progress` for too long.
  void renew_after(moment progress);

  /// Releases the lease, and fails it.
  void give_up(const error& reason);

  /// Whether the source has said nothing yet to a request for a version.
  bool is_unanswered() const { return is_wanted_ && !parked_after && !granted && !failure; }

  std::optional<int64_t> parked_after;
  std::optional<grant> granted;
  std::optional<group_state> group_news;
  std::optional<error> failure;
  bool is_confirmed = false; ///< It has then ended, and can no longer fail.
  bool has_cut_reads = false;
  moment last_heard = now();

private:
  friend class source;

  void note_answer(bool confirms);
  void hear(const parked& news) { parked_after = news.latest; }
  void hear(const ended& news) { fail(to_->blame(news.reason)); }
  void hear(const group_state& news) { group_news = news; }
  void fail(const error& reason);

  std::shared_ptr<source> to_;
  task changed_;
  uint64_t id_;
  bool is_wanted_ = false;
  bool needs_release_ = false;
  task_group work_;
};

} // namespace shardwire::sync
