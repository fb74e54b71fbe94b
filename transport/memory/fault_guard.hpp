#pragma once

#include "shardwire/transport/memory/registration.hpp"

namespace shardwire {

/// Keeps a read-only mapping of a file from killing the process. Reading a page that the file no
/// longer has, or that its disk cannot deliver, raises SIGBUS. A handler then notes the fault and
/// puts zeros in place of the whole mapping, so that the copy goes on and can be failed afterwards.
/// Every other SIGBUS goes to the handler that was there before.
class fault_guard {
public:
  /// It must end before the range is unmapped.
  explicit fault_guard(address_range mapping);
  fault_guard(const fault_guard&) = delete;
  fault_guard& operator=(const fault_guard&) = delete;
  ~fault_guard();

  bool has_faulted() const;

  /// Puts the handler first again, if the application has installed one of its own since, as
  /// Python's `faulthandler` does.
  static void renew_handler();

  struct entry;

private:
  entry* entry_;
};

} // namespace shardwire
