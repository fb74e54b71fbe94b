#pragma once

#include <atomic>
#include <list>

#include "shardwire/base/async/polling.hpp"
#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/runtime/calls/attachments.hpp"

namespace shardwire::python {

class mailbox;

/// Work for a Python thread. If it is dropped with no answer, the answer is an error.
struct request {
  message asked;
  std::optional<promise<json>> answer;
  std::shared_ptr<mailbox> attached;
};

/// Requests from any thread, for one Python thread that waits on `fd`. Thread-safe.
class mailbox {
public:
  static expected<std::shared_ptr<mailbox>> open();

  /// An eventfd, which is readable when there is news.
  int fd() const { return bell_.get(); }

  void tell(json value);
  future<json> ask(message asked, std::shared_ptr<mailbox> attached = {});

  /// For threads that exist to run a user's code, though they may not wait for a future.
  expected<json> ask_and_wait(json value, duration timeout = std::chrono::years{50});

  /// For the Python thread, which must not hold the GIL. Blocks until there is news, and is
  /// false if a signal came first.
  bool wait();

  std::vector<request> take();
  bool is_closed() const { return is_closed_; }

  /// Fails every request that has no answer yet, and all later ones, with the first `reason` given.
  void close(const error& reason = {errc::actor, "it has ended; spawn it again"});

private:
  void post(request next);

  unique_fd bell_;
  std::mutex mutex_;
  std::vector<request> waiting_;
  std::atomic<bool> has_requests_ = false;
  idle_poller poller_;
  std::list<future<json>> unanswered_;
  size_t next_sweep_ = 0;
  error reason_; ///< Set once, before `is_closed_`.
  std::atomic<bool> is_closed_ = false;
};

/// The same mailbox, which closes when the last copy of this pointer goes.
std::shared_ptr<mailbox> closing_with_last_copy(const std::shared_ptr<mailbox>& box);

} // namespace shardwire::python
