#pragma once

#include <string>

#include "shardwire/transport/future.hpp"

namespace shardwire {

struct settings {
  /// HOST or HOST:PORT. Anything but loopback lets other hosts connect.
  std::string listen = "127.0.0.1";
  /// Addresses that peers should dial, with commas between. Empty: those listened on.
  std::string advertise;
  /// The secret that peers must prove. Empty: this user's token file, made on first use.
  std::string token;
  /// "auto", or the one back end to use: "shm", "verbs" or "tcp".
  std::string transport = "auto";
  /// The deadline of an operation that names none.
  duration timeout = std::chrono::minutes{5};
  /// For dialling a peer and proving the token.
  duration connect_timeout = std::chrono::seconds{20};
  /// Threads that copy shared memory. 0: one per usable core, up to 8.
  int copy_threads = 0;

  /// The defaults, changed by the `SHARDWIRE_*` variables.
  static expected<settings> from_environment();
};

} // namespace shardwire
