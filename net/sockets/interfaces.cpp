#include "shardwire/net/sockets/interfaces.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

namespace {

/// By the names that Docker, Podman, libvirt, LXC and Kubernetes give them. Other bridges often
/// carry the host's own address.
bool is_for_containers(const interface_address& one) {
  constexpr std::array prefixes{"docker", "cni",     "podman",    "virbr",       "lxcbr",
                                "lxdbr",  "flannel", "kube-ipvs", "nodelocaldns"};
  const auto& name = one.interface;
  bool is_docker_network = name.size() == 15 && name.starts_with("br-") &&
                           name.find_first_not_of("0123456789abcdef", 3) == std::string::npos;
  return is_docker_network || std::ranges::any_of(prefixes, [&](const char* prefix) {
           return name.starts_with(prefix);
         });
}

int mask_bits(const sockaddr* mask, bool is_ipv6) {
  if (mask == nullptr)
    return 128;
  if (!is_ipv6)
    return 96 + std::popcount(reinterpret_cast<const sockaddr_in*>(mask)->sin_addr.s_addr);
  int bits = 0;
  for (auto byte : reinterpret_cast<const sockaddr_in6*>(mask)->sin6_addr.s6_addr)
    bits += std::popcount(byte);
  return bits;
}

expected<std::vector<std::string>> hosts_that_match(const std::vector<interface_address>& all,
                                                    const std::string& wanted) {
  std::vector<std::string> hosts;
  for (auto pattern : split(wanted, ',')) {
    auto range = subnet::parse(pattern);
    for (const auto& one : all)
      if ((range ? range->contains(one.network.address)
                 : glob_matches(std::string{pattern}, one.interface)) &&
          std::ranges::count(hosts, one.host) == 0)
        hosts.push_back(one.host);
  }
  if (!hosts.empty())
    return hosts;
  std::vector<std::string> known(all.size());
  std::ranges::transform(all, known.begin(),
                         [](auto& one) { return fmt::format("{} ({})", one.interface, one.host); });
  return fail(errc::invalid_argument,
              "no address of this host matches the setting interfaces, '{}'; give names or subnets "
              "from among {}",
              wanted, fmt::join(known, ", "));
}

} // namespace

std::vector<interface_address> own_addresses() {
  ifaddrs* first = nullptr;
  ::getifaddrs(&first);
  std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list{first, ::freeifaddrs};
  std::vector<interface_address> found;
  for (const auto* entry = first; entry != nullptr; entry = entry->ifa_next) {
    auto family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6)
      continue;
    bool reaches_others = (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP;
    const void* address = &reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr;
    if (family == AF_INET6) {
      address = &reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr)->sin6_addr;
      reaches_others = reaches_others && !IN6_IS_ADDR_LINKLOCAL(address);
    }
    std::array<char, INET6_ADDRSTRLEN> text{};
    ::inet_ntop(family, address, text.data(), text.size());
    found.push_back({entry->ifa_name,
                     text.data(),
                     family == AF_INET6,
                     reaches_others,
                     {parse_ip_address(text.data()).value_or(ip_address{}),
                      mask_bits(entry->ifa_netmask, family == AF_INET6)}});
  }
  return found;
}

uint32_t megabits_of(const std::string& interface) {
  ethtool_cmd link{.cmd = ETHTOOL_GSET};
  ifreq request{};
  interface.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = reinterpret_cast<char*>(&link);
  unique_fd socket{::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  auto megabits = ::ioctl(socket.get(), SIOCETHTOOL, &request) == 0 ? ethtool_cmd_speed(&link) : 0;
  return megabits == UINT32_MAX ? 0 : megabits;
}

expected<std::vector<std::string>> hosts_to_advertise(bool with_ipv6, const std::string& wanted) {
  auto all = own_addresses();
  std::erase_if(all, [&](auto& one) { return !one.reaches_others || (one.is_ipv6 && !with_ipv6); });
  if (!wanted.empty())
    return hosts_that_match(all, wanted);
  if (!std::ranges::all_of(all, is_for_containers))
    std::erase_if(all, is_for_containers);
  std::ranges::stable_partition(all, [](auto& one) { return one.interface.starts_with("ib"); });
  std::vector<std::string> hosts(all.size());
  std::ranges::transform(all, hosts.begin(), &interface_address::host);
  return hosts.empty() ? std::vector<std::string>{"127.0.0.1"} : hosts;
}

} // namespace shardwire
