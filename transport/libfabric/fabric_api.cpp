#include "shardwire/transport/libfabric/fabric_api.hpp"

#include <dlfcn.h>

#include <array>
#include <csignal>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "shardwire/transport/rdma/symbol_binder.hpp"
#include "shardwire/transport/verbs/rail_choice.hpp"

namespace shardwire {
namespace {

/// Distributions link libfabric with libinfinipath, which takes over SIGINT, SIGTERM and the
/// signals of a crash as it is loaded. The program gets its own handlers back.
void* load_and_keep_signals(const char* name) {
  std::array<struct sigaction, 32> before{};
  for (size_t number = 1; number < before.size(); ++number)
    ::sigaction(static_cast<int>(number), nullptr, &before[number]);
  void* library = ::dlopen(name, RTLD_NOW);
  for (size_t number = 1; number < before.size(); ++number)
    if (struct sigaction now{}; ::sigaction(static_cast<int>(number), nullptr, &now) == 0 &&
                                now.sa_handler != before[number].sa_handler)
      ::sigaction(static_cast<int>(number), &before[number], nullptr);
  return library;
}

/// Two defaults of the provider for verbs do not suit, and only variables change them. They are
/// left alone on hosts whose NICs have a provider of their own, where NCCL uses libfabric too.
void configure_verbs_provider() {
  constexpr int default_peers = 1024;
  constexpr int entries_per_peer = 256;
  auto choice = verbs_api::load().and_then([](const auto* api) { return choose_rails(*api, {}); });
  if (!choice || has_libfabric_only_device())
    return;
  for (const auto& port : choice->all) {
    // Its cache would keep pages pinned after their registration has ended.
    ::setenv("FI_MR_CACHE_MAX_COUNT", "0", 0);
    // It sizes each completion queue for that many peers, and fails on a device that has no queue
    // so large, such as Soft-RoCE.
    if (auto peers = port->limits.max_cqe / entries_per_peer; peers < default_peers)
      ::setenv("FI_UNIVERSE_SIZE", std::to_string(peers).c_str(), 0);
  }
}

expected<fabric_api> open_libfabric() {
  configure_verbs_provider();
  symbol_binder bind{load_and_keep_signals("libfabric.so.1")};
  if (bind.library == nullptr)
    return fail(errc::unavailable,
                "libfabric is not installed (Debian: libfabric1), or not on LD_LIBRARY_PATH (AWS "
                "puts it in /opt/amazon/efa/lib)");
  fabric_api api{};
  bind(api.version, "fi_version");
  bind(api.getinfo, "fi_getinfo");
  bind(api.dupinfo, "fi_dupinfo");
  bind(api.freeinfo, "fi_freeinfo");
  bind(api.fabric, "fi_fabric");
  bind(api.strerror, "fi_strerror");
  if (bind.missing != nullptr)
    return fail(errc::unavailable, "libfabric has no {}", bind.missing);
  return api;
}

} // namespace

expected<const fabric_api*> fabric_api::load() {
  static const auto* loaded = new expected<fabric_api>{open_libfabric()}; // Outlives every engine.
  SHARDWIRE_CHECK(*loaded);
  return &**loaded;
}

expected<void> fabric_api::check(int64_t result, const std::string& what) const {
  if (result >= 0)
    return {};
  return fail(errc::unavailable, "libfabric cannot {}: {}", what,
              strerror(static_cast<int>(-result)));
}

} // namespace shardwire
