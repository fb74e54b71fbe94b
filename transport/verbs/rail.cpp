#include "shardwire/transport/verbs/rail.hpp"

#include <netinet/in.h>
#include <sys/resource.h>

#include <cstring>
#include <optional>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/text.hpp"

namespace shardwire {
namespace {

/// RoCE v2 can be routed and v1 cannot; a link-local address reaches only its own segment.
int preference(const ibv_gid_entry& entry) {
  in6_addr address{};
  std::memcpy(&address, entry.gid.raw, sizeof address);
  if (IN6_IS_ADDR_UNSPECIFIED(&address))
    return 0;
  if (entry.gid_type == IBV_GID_TYPE_IB)
    return 1;
  return 1 + (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 4 : 0) +
         (IN6_IS_ADDR_LINKLOCAL(&address) ? 0 : 2) + (IN6_IS_ADDR_V4MAPPED(&address) ? 1 : 0);
}

expected<ibv_gid_entry> choose_gid(const rail& port) {
  ibv_gid_entry best{};
  for (int index = 0; index < port.link.gid_tbl_len; ++index) {
    ibv_gid_entry entry{};
    if (port.api.query_gid_ex(port.context.get(), port.port, index, &entry, 0, sizeof entry) == 0 &&
        preference(entry) > preference(best))
      best = entry;
  }
  if (preference(best) == 0)
    return fail(errc::unavailable, "{} has no GID (its interface needs an address)", port.name);
  return best;
}

/// `ports` is set to the device's number of ports as soon as that is known.
expected<std::shared_ptr<const rail>> open_rail(const verbs_api& api, ibv_device& device, int port,
                                                int& ports) {
  auto result = std::make_shared<rail>(rail{
      api, fmt::format("{}:{}", device.name, port), {api.open_device(&device), api.close_device}});
  auto* context = result->context.get();
  if (context == nullptr || api.query_device(context, &result->limits) != 0)
    return fail(errc::unavailable, "cannot open {}: {}", device.name, errno_text(errno));
  ports = result->limits.phys_port_cnt;
  result->port = port;
  if (api.query_port(context, port, &result->link) != 0 || result->link.state != IBV_PORT_ACTIVE)
    return fail(errc::unavailable, "the link of {} is down", result->name);
  if (result->limits.max_qp_init_rd_atom < 1 || result->limits.max_qp_rd_atom < 1)
    return fail(errc::unavailable, "{} has no RDMA reads on RC queue pairs", result->name);
  SHARDWIRE_TRY(gid, choose_gid(*result));
  result->gid = gid;
  result->domain = {api.alloc_pd(context), api.dealloc_pd};
  if (!result->domain)
    return fail(errc::unavailable, "{} gives no protection domain: {}", result->name,
                errno_text(errno));
  return result;
}

} // namespace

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
  return fail(cause == ENOMEM ? errc::limit : errc::io,
              "cannot register {} with {}: {}; check that the memory is mapped", wanted, name,
              errno_text(cause));
}

expected<rail_list> open_rails(const verbs_api& api) {
  int count = 0;
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices{api.get_device_list(&count),
                                                               api.free_device_list};
  rail_list rails;
  error problem{errc::unavailable, "this host has no RDMA device"};
  for (int i = 0; devices && i < count; ++i)
    for (int port = 1, ports = 1; port <= ports; ++port) {
      auto opened = open_rail(api, *devices.get()[i], port, ports);
      if (opened)
        rails.push_back(*opened);
      else
        problem = opened.error();
    }
  if (rails.empty())
    return unexpected{problem};
  return rails;
}

} // namespace shardwire
