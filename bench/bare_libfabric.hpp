#pragma once

#include <functional>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

// A plain loop of `fi_read`, with both processes polling without a pause. It has the same provider,
// the same size of request and as many of them in flight as the back end. `socket` joins the two.

expected<void> serve_bare_libfabric(const view& source, int socket);

/// Gives what reads the whole source once.
expected<std::function<expected<void>()>> connect_bare_libfabric(const view& target, int socket);

} // namespace shardwire
