#include "shardwire/transport/verbs/rail.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/sockets/interfaces.hpp"

namespace shardwire {
namespace {

bool is_among(const in6_addr& address, const std::vector<interface_address>& own) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&address);
  ::inet_ntop(is_ipv4 ? AF_INET : AF_INET6, address.s6_addr + (is_ipv4 ? 12 : 0), text.data(),
              text.size());
  return std::ranges::any_of(own, [&](const auto& one) { return one.host == text.data(); });
}

/// RoCE v2 can be routed and v1 cannot; a link-local address reaches only its own segment. A port's
/// table also has the addresses of other network namespaces, such as those of neighbouring pods.
int preference(const ibv_gid_entry& entry, const std::vector<interface_address>& own) {
  in6_addr address{};
  std::memcpy(&address, entry.gid.raw, sizeof address);
  if (IN6_IS_ADDR_UNSPECIFIED(&address))
    return 0;
  if (entry.gid_type == IBV_GID_TYPE_IB)
    return 1;
  return 1 + (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 8 : 0) +
         (IN6_IS_ADDR_LINKLOCAL(&address) ? 0 : 4) + (is_among(address, own) ? 2 : 0) +
         (IN6_IS_ADDR_V4MAPPED(&address) ? 1 : 0);
}

expected<ibv_gid_entry> choose_gid(const rail& port) {
  auto own = own_addresses();
  ibv_gid_entry best{};
  for (int index = 0; index < port.link.gid_tbl_len; ++index) {
    ibv_gid_entry entry{};
    if ((port.wanted_gid_index < 0 || port.wanted_gid_index == index) &&
        port.api.query_gid_ex(port.context.get(), port.port, index, &entry, 0, sizeof entry) == 0 &&
        preference(entry, own) > preference(best, own))
      best = entry;
  }
  if (preference(best, own) > 0)
    return best;
  if (port.wanted_gid_index >= 0)
    return fail(errc::invalid_argument,
                "{} has no GID at gid_index {}; leave it at -1 to have one chosen", port.name,
                port.wanted_gid_index);
  return fail(errc::unavailable, "{} has no GID (its interface needs an address)", port.name);
}

ibv_context* open_context(rail& port, ibv_device& device, bool for_indirect_keys) {
  const auto* mlx5 = for_indirect_keys ? port.api.load_mlx5() : nullptr;
  mlx5dv_context_attr devx{MLX5DV_CONTEXT_FLAGS_DEVX, 0};
  if (auto* context = mlx5 != nullptr && mlx5->is_supported(&device)
                          ? mlx5->open_device(&device, &devx)
                          : nullptr) {
    port.mlx5 = mlx5;
    return context;
  }
  return port.api.open_device(&device);
}

} // namespace

expected<std::shared_ptr<rail>> rail::open(const verbs_api& api, ibv_device& device, int port,
                                           const settings& options) {
  std::shared_ptr<rail> result{new rail{api, device.name, static_cast<uint8_t>(port),
                                        fmt::format("{}:{}", device.name, port), options.gid_index,
                                        static_cast<uint8_t>(options.traffic_class)}};
  auto* context = open_context(*result, device, options.indirect_keys);
  result->context = {context, api.close_device};
  if (context == nullptr || api.query_device(context, &result->limits) != 0)
    return fail(errc::unavailable, "cannot open {}: {}", device.name, errno_text(errno));
  if (result->limits.max_qp_init_rd_atom < 1 || result->limits.max_qp_rd_atom < 1)
    return fail(errc::unavailable, "{} has no RDMA reads on RC queue pairs", device.name);
  result->domain = {api.alloc_pd(context), api.dealloc_pd};
  if (!result->domain)
    return fail(errc::unavailable, "{} gives no protection domain: {}", device.name,
                errno_text(errno));
  result->refresh();
  return result;
}

void rail::refresh() {
  if (broken)
    usable = fail(errc::unavailable, "{} has failed", name);
  else if (api.query_port(context.get(), port, &link) != 0 || link.state != IBV_PORT_ACTIVE)
    usable = fail(errc::unavailable, "the link of {} is down", name);
  else
    usable = choose_gid(*this).map([this](const ibv_gid_entry& best) { gid = best; });
}

int rail::megabits() const {
  // Each code is one bit. The speeds are those of SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR.
  constexpr std::array lanes{1, 4, 8, 12, 2, 0, 0, 0, 0};
  constexpr std::array of_a_lane{2'500, 5'000, 10'000, 10'000, 14'000, 25'000, 50'000, 100'000, 0};
  return lanes[std::countr_zero(link.active_width)] *
         of_a_lane[std::countr_zero(link.active_speed)];
}

expected<verbs_ptr<ibv_mr>> rail::register_memory(void* base, size_t size, int rights) const {
  if (auto* registered = api.reg_mr(domain.get(), base, size, rights))
    return verbs_ptr<ibv_mr>{registered, api.dereg_mr};
  int cause = errno;
  auto wanted = format_bytes(static_cast<int64_t>(size));
  if (rlimit limit{}; (cause == ENOMEM || cause == EPERM) &&
                      ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    return fail(errc::limit,
                "cannot register {} with {}: locked memory is limited to {}; raise it with "
                "`ulimit -l unlimited`",
                wanted, name, format_bytes(static_cast<int64_t>(limit.rlim_cur)));
  return fail(cause == ENOMEM                      ? errc::limit
              : cause == EFAULT || cause == EACCES ? errc::access
                                                   : errc::io,
              "cannot register {} with {}: {}; check that the memory is mapped", wanted, name,
              errno_text(cause));
}

} // namespace shardwire
