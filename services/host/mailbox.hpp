#pragma once

// An actor as its own logic sees it. That logic includes no CAF header, and so compiles quickly.

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/base/async/tasks.hpp"

namespace shardwire {

/// An ordered exchange of messages between two actors.
using line_id = uint64_t;

class line_listener {
public:
  virtual ~line_listener() = default;
  virtual void receive(line_id line, std::string_view bytes) = 0;
  /// Nothing more comes on this line, and it need not be hung up.
  virtual void lose(line_id line, const error& reason) = 0;
};

/// What the publishers and subscribers of one process add up to.
struct sync_figures {
  int64_t leases = 0;
  int64_t revoked_leases = 0;
  int64_t failed_pulls = 0;
  std::vector<int64_t> offered;
  std::vector<int64_t> held;
};

/// What lives in an actor. It never blocks: events only change its state, and `advance` then does
/// whatever has become possible.
class resident {
public:
  virtual ~resident() = default;

  /// For the lines that others dial.
  virtual line_listener& door() = 0;
  virtual void advance() = 0;
  virtual void add_figures(sync_figures& sums) const = 0;

  /// The actor then ends as soon as `is_quiet`.
  virtual void stop(const error& reason) = 0;
  virtual bool is_quiet() const = 0;
};

/// For the actor's own thread only.
class mailbox {
public:
  virtual ~mailbox() = default;

  virtual engine& transfers() = 0;

  /// Messages can be sent at once. If the actor cannot be found, the line is lost.
  virtual line_id dial(const peer_id& peer, const std::string& name, line_listener& listener) = 0;
  virtual void send(line_id line, std::string bytes) = 0;
  virtual void hang_up(line_id line) = 0;

  /// Asks for an `advance` by then. Each `advance` must ask again for what it still needs.
  virtual void wake_by(moment when) = 0;

  /// A function that causes an `advance`, for any thread.
  virtual std::function<void()> waker() = 0;

  /// Causes an `advance` when the future is done.
  template <class T>
  future<T> watch(future<T> pending) {
    pending.on_done([wake = waker()](const expected<T>&) { wake(); });
    return pending;
  }

  /// Whether that time has come. If not, the actor wakes for it.
  bool is_due(moment when) {
    if (now() >= when)
      return true;
    wake_by(when);
    return false;
  }
};

} // namespace shardwire
