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
#include "shardwire/transport/buffers/generation_table.hpp"

namespace shardwire {
namespace {

ip_address address_in(const ibv_gid_entry& entry) {
  return std::to_array(entry.gid.raw);
}

/// Null if no interface of this process's network namespace has that address.
const subnet* subnet_of(const ibv_gid_entry& entry, const std::vector<interface_address>& own) {
  auto found =
      std::ranges::find(own, address_in(entry), [](auto& one) { return one.network.address; });
  return found != own.end() ? &found->network : nullptr;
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
         (IN6_IS_ADDR_LINKLOCAL(&address) ? 0 : 4) + (subnet_of(entry, own) != nullptr ? 2 : 0) +
         (IN6_IS_ADDR_V4MAPPED(&address) ? 1 : 0);
}

expected<void> choose_gid(rail& port) {
  auto own = own_addresses();
  auto wanted_index = port.options.gid_index;
  auto wanted_subnet = port.is_ethernet() ? subnet::parse(port.options.gid_subnet) : std::nullopt;
  ibv_gid_entry best{};
  for (int index = 0; index < port.link.gid_tbl_len; ++index) {
    ibv_gid_entry entry{};
    if ((wanted_index < 0 || wanted_index == index) &&
        port.api.query_gid_ex(port.context.get(), port.port, index, &entry, 0, sizeof entry) == 0 &&
        (!wanted_subnet || wanted_subnet->contains(address_in(entry))) &&
        preference(entry, own) > preference(best, own))
      best = entry;
  }
  if (preference(best, own) > 0) {
    port.gid = best;
    const auto* known = subnet_of(best, own);
    int usual_bits = IN6_IS_ADDR_V4MAPPED(best.gid.raw) ? 96 + 24 : 64;
    port.network = known != nullptr ? *known : subnet{address_in(best), usual_bits};
    return {};
  }
  if (wanted_subnet)
    return fail(errc::unavailable, "{} has no address in gid_subnet {}", port.name,
                port.options.gid_subnet);
  if (wanted_index >= 0)
    return fail(errc::invalid_argument,
                "{} has no GID at gid_index {}; leave it at -1 to have one chosen", port.name,
                wanted_index);
  return fail(errc::unavailable, "{} has no GID (its interface needs an address)", port.name);
}

/// Two limited members of a partition cannot reach each other, and a partitioned fabric makes every
/// host one in the default partition, at index 0.
expected<void> choose_partition(rail& port) {
  auto key_at = [&](int index) {
    uint16_t key = 0;
    return port.api.query_pkey(port.context.get(), port.port, index, &key) == 0 ? ntohs(key) : 0;
  };
  constexpr int full_member = 0x8000;
  if (int wanted = port.options.pkey_index; wanted >= 0 && !port.is_ethernet()) {
    port.pkey_index = wanted;
    if ((key_at(wanted) & ~full_member) != 0)
      return {};
    return fail(errc::invalid_argument,
                "{} has no P_Key at pkey_index {}; leave it at -1 to have one chosen", port.name,
                wanted);
  }
  int index = 0;
  while (index < port.link.pkey_tbl_len && key_at(index) <= full_member)
    ++index;
  port.pkey_index = index < port.link.pkey_tbl_len ? index : 0;
  return {};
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
                                        fmt::format("{}:{}", device.name, port), options}};
  auto* context = open_context(*result, device, options.indirect_keys);
  result->context = {context, api.close_device};
  if (context == nullptr || api.query_device(context, &result->limits) != 0)
    return fail(errc::unavailable, "cannot open {}: {}", device.name, errno_text(errno));
  if (result->limits.max_qp_init_rd_atom < 1 || result->limits.max_qp_rd_atom < 1)
    return fail(errc::unavailable,
                "{} has no RDMA reads on RC queue pairs (AWS EFA is reached through libfabric)",
                device.name);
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
    usable = choose_gid(*this).and_then([this] { return choose_partition(*this); });
}

int rail::megabits() const {
  // Each code is one bit. The speeds are those of SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR.
  constexpr std::array lanes{1, 4, 8, 12, 2, 0, 0, 0, 0};
  constexpr std::array of_a_lane{2'500, 5'000, 10'000, 10'000, 14'000, 25'000, 50'000, 100'000, 0};
  return lanes[std::countr_zero(link.active_width)] *
         of_a_lane[std::countr_zero(link.active_speed)];
}

int rail::rights_for(int64_t bytes, bool writable) const {
  // A read of a generation word proves that earlier writes have landed only if it keeps its order.
  // Ranges as small as their pages gain nothing from relaxing it.
  bool is_relaxed = options.relaxed_ordering && bytes > generation_table::page_bytes;
  return access_flags(writable) | (is_relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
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
                "`ulimit -l unlimited`, or for containers with LimitMEMLOCK in containerd's unit",
                wanted, name, format_bytes(static_cast<int64_t>(limit.rlim_cur)));
  return fail(cause == ENOMEM                      ? errc::limit
              : cause == EFAULT || cause == EACCES ? errc::access
                                                   : errc::io,
              "cannot register {} with {}: {}; check that the memory is mapped", wanted, name,
              errno_text(cause));
}

} // namespace shardwire
