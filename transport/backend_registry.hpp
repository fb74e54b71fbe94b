#pragma once

/// Adds a back end of your own to those that runtimes try. `shardwire/transport/backend.hpp` says
/// how to write one. The `shardwire` command and the Python package have only the built-in back
/// ends.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardwire/base/error.hpp"

namespace shardwire {

class backend;
struct backend_context;

/// Makes the back end for one runtime. It runs on the event loop of each runtime that starts,
/// unless the setting `transport` leaves the back end out. If it fails with `errc::unavailable`,
/// the runtime starts without the back end, unless `transport` names no other. Any other error
/// keeps the runtime from starting.
using backend_maker = std::function<expected<std::shared_ptr<backend>>(const backend_context&)>;

/// Adds a back end to the runtimes that start from now on. Call it in every process that is to use
/// the back end. Runtimes try it after shared memory and before RDMA, and the setting
/// `transport=NAME` forces it. Any thread may call this, also before `main`.
///
/// `name` has up to 16 lower-case letters, digits and underscores, and must be what `backend::name`
/// returns. Fails with `errc::invalid_argument` if the name has another form or is taken, or `make`
/// is empty.
expected<void> register_backend(std::string name, backend_maker make);

/// Internal.
struct known_backend {
  std::string name;
  backend_maker make;
};

/// Internal. The back ends in the order in which they are tried.
std::vector<known_backend> known_backends();

} // namespace shardwire
