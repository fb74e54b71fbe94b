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

/// What the providers for TCP and verbs need to be told, which only variables can do. Nothing is
/// changed on hosts whose NICs have a provider of their own, where NCCL uses libfabric too.
std::map<std::string, std::string> provider_variables() {
  if (has_libfabric_only_device())
    return {};
  // Each endpoint would take 70 MB of buffers for messages, of which none is ever sent. The cache
  // would keep pages pinned after their registration has ended.
  std::map<std::string, std::string> all{{"FI_OFI_RXM_BUFFER_SIZE", "256"},
                                         {"FI_OFI_RXM_MSG_RX_SIZE", "32"},
                                         {"FI_MR_CACHE_MAX_COUNT", "0"}};
  // A completion queue is sized for that many peers, which is more than Soft-RoCE can give.
  constexpr int default_peers = 1024;
  constexpr int entries_per_peer = 256;
  auto choice = verbs_api::load().and_then([](const auto* api) { return choose_rails(*api, {}); });
  for (const auto& port : choice ? choice->all : rail_list{})
    if (auto peers = port->limits.max_cqe / entries_per_peer; peers < default_peers)
      all["FI_UNIVERSE_SIZE"] = std::to_string(peers);
  return all;
}

/// libfabric reads its variables at its first call. The user's own win, and children get none.
void start_providers(const fabric_api& api) {
  auto added = provider_variables();
  std::erase_if(added, [](const auto& one) { return std::getenv(one.first.c_str()) != nullptr; });
  for (const auto& [name, value] : added)
    ::setenv(name.c_str(), value.c_str(), 0);
  if (fi_info* found = nullptr;
      api.getinfo(api.version(), nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr, &found) == 0)
    api.freeinfo(found);
  for (const auto& [name, value] : added)
    ::unsetenv(name.c_str());
}

expected<fabric_api> open_libfabric() {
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
  start_providers(api);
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
