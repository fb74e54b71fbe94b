#pragma once

// How a home learns whether a writer's process has ended well. The exit status is known only after
// the writer's runtime has gone, so each writer keeps one socket to the home that belongs to its
// process. It sends a byte if it exits with 0. Any other end closes the socket with nothing sent.

#include "shardwire/base/async/executor.hpp"
#include "shardwire/services/store/protocol.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire::storage {

/// Gives the id of this process's line to the volume, which is dialled if there is none, or if it
/// is the `broken` one.
future<uint64_t> open_exit_line(engine& transfers, const volume_handle& home, uint64_t broken = 0);

/// `exit` calls this itself. It is for ways to end that skip the handlers of `exit`.
void announce_exit(int status);

/// For a process that was told to stop, and so may exit with 0 though its work is not done.
void count_exit_as_failure();

/// A volume's ends of the lines. For its actor's thread.
class exit_watch {
public:
  struct ending {
    uint64_t line = 0;
    bool is_clean = false;
  };

  /// `changed` runs on the current executor when a line has ended.
  exit_watch(engine& transfers, uint64_t volume, task changed);
  exit_watch(const exit_watch&) = delete;
  ~exit_watch();

  /// If so, `take_endings` will give its end.
  bool is_open(uint64_t line) const;

  /// Once this is done, `is_open` knows every line that its writer knew of before.
  future<void> catch_up() const;

  std::vector<ending> take_endings();

private:
  struct state;

  engine_core& core_;
  const std::string purpose_;
  std::shared_ptr<state> state_;
};

} // namespace shardwire::storage
