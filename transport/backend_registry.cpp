#include "shardwire/transport/backend_registry.hpp"

#include <algorithm>
#include <array>
#include <mutex>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/backend.hpp"

namespace shardwire {
namespace {

/// A setting's value, and the purposes of connections that belong to no back end.
constexpr std::array<std::string_view, 2> reserved{"auto", "link"};

struct registry {
  std::mutex mutex;
  std::vector<known_backend> backends{{"local", make_local_backend},
                                      {"shm", make_shm_backend},
                                      {"libfabric", make_libfabric_backend},
                                      {"verbs", make_verbs_backend},
                                      {"tcp", make_tcp_backend}};

  auto find(std::string_view name) {
    return std::find_if(backends.begin(), backends.end(),
                        [&](const known_backend& one) { return one.name == name; });
  }
};

registry& the_registry() {
  static auto& only = *new registry; // Engines may start while the process exits.
  return only;
}

} // namespace

expected<void> register_backend(std::string name, backend_maker make) {
  if (name.empty() || name.size() > handshake::max_purpose_length ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos)
    return fail(errc::invalid_argument,
                "'{}' cannot name a back end; use up to {} lower-case letters, digits and '_'",
                name, handshake::max_purpose_length);
  if (!make)
    return fail(errc::invalid_argument, "back end {} has no maker; pass a function", name);
  auto& all = the_registry();
  std::lock_guard lock{all.mutex};
  if (all.find(name) != all.backends.end() ||
      std::count(reserved.begin(), reserved.end(), name) > 0)
    return fail(errc::invalid_argument, "the name {} is taken; give the back end another", name);
  add_transport_name(name);
  all.backends.insert(all.find("libfabric"), {std::move(name), std::move(make)});
  return {};
}

std::vector<known_backend> known_backends() {
  auto& all = the_registry();
  std::lock_guard lock{all.mutex};
  return all.backends;
}

} // namespace shardwire
