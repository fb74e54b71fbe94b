#pragma once

// Which back ends an engine tries. docs/back-ends.md says how to write one.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardwire/base/error.hpp"

namespace shardwire {

class backend;
struct backend_context;

/// Runs on the loop of each engine that starts. With `errc::unavailable`, it starts without.
using backend_maker = std::function<expected<std::shared_ptr<backend>>(const backend_context&)>;

/// Adds a back end to engines that start from now on. They try it after shared memory and before
/// verbs. The name is up to 16 lower-case letters, digits and underscores, as `backend::name` gives
/// it, and becomes a value of the `transport` setting. Thread-safe, also before `main`.
expected<void> register_backend(std::string name, backend_maker make);

struct known_backend {
  std::string name;
  backend_maker make;
};

/// In the order in which they are tried.
std::vector<known_backend> known_backends();

} // namespace shardwire
