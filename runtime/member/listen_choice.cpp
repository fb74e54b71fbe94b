#include "shardwire/runtime/member/listen_choice.hpp"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <memory>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/net/sockets/interfaces.hpp"
#include "shardwire/net/sockets/sockets.hpp"

namespace shardwire {
namespace {

/// One for each address of the host. Connecting a datagram socket picks a route and sends nothing.
std::vector<std::string> source_addresses(const std::string& host) {
  addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* first = nullptr;
  if (::getaddrinfo(host.c_str(), "9", &hints, &first) != 0)
    return {};
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> list{first, ::freeaddrinfo};
  std::vector<std::string> found;
  auto own = own_addresses();
  for (const auto* one = first; one != nullptr; one = one->ai_next) {
    std::array<char, NI_MAXHOST> text{};
    // The route to a secondary address of this host starts at the primary one, which nobody dials.
    if (::getnameinfo(one->ai_addr, one->ai_addrlen, text.data(), text.size(), nullptr, 0,
                      NI_NUMERICHOST) == 0 &&
        std::ranges::count(own, text.data(), &interface_address::host) > 0) {
      found.emplace_back(text.data());
      continue;
    }
    unique_fd socket{::socket(one->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    sockaddr_storage storage{};
    socklen_t size = sizeof storage;
    auto* source = reinterpret_cast<sockaddr*>(&storage);
    if (::connect(socket.get(), one->ai_addr, one->ai_addrlen) == 0 &&
        ::getsockname(socket.get(), source, &size) == 0 &&
        ::getnameinfo(source, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0)
      found.emplace_back(text.data());
  }
  return found;
}

/// Those that a wildcard listener would advertise, and so none of a bridge for containers.
std::vector<interface_address> addresses_for_peers() {
  auto all = own_addresses();
  std::erase_if(all, [advertised = hosts_to_advertise(true, {}).value()](const auto& one) {
    return !one.reaches_others || std::ranges::count(advertised, one.host) == 0;
  });
  return all;
}

bool is_infiniband(const interface_address& one) {
  return one.interface.starts_with("ib");
}

/// Virtual devices claim 10 Gb/s. One that claims nothing counts the same, so that they do not win.
std::pair<bool, uint32_t> speed_class(const interface_address& one) {
  constexpr uint32_t assumed_megabits = 10'000;
  auto megabits = megabits_of(one.interface);
  return {is_infiniband(one), megabits > 0 ? megabits : assumed_megabits};
}

bool is_on_private_network(const interface_address& one) {
  constexpr std::array ranges{"10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16",
                              "fc00::/7"};
  return std::ranges::any_of(ranges, [&](const char* range) {
    return subnet::parse(range).value_or(subnet{}).contains(one.network.address);
  });
}

} // namespace

std::string listen_toward(const std::vector<std::string>& hosts) {
  auto own = addresses_for_peers();
  std::vector<std::string> chosen;
  auto choose = [&](auto found) {
    if (found != own.end() && std::ranges::count(chosen, found->host) == 0)
      chosen.push_back(found->host);
  };
  for (const auto& host : hosts)
    for (const auto& source : source_addresses(host)) {
      auto found = std::ranges::find(own, source, &interface_address::host);
      // A peer on that network may have no IPv6.
      if (found != own.end() && found->is_ipv6)
        choose(std::ranges::find_if(own, [&](const auto& one) {
          return one.interface == found->interface && !one.is_ipv6;
        }));
      choose(found);
    }
  return chosen.empty() ? any_address() : fmt::to_string(fmt::join(chosen, ","));
}

std::string with_fastest_interface(const std::string& listen) {
  auto own = addresses_for_peers();
  auto hosts = split(listen, ',');
  auto best = std::ranges::find(own, hosts.front(), &interface_address::host);
  if (best == own.end())
    return listen;
  for (auto one = own.begin(); one != own.end(); ++one) {
    bool may_be_opened =
        is_infiniband(*one) || is_on_private_network(*one) || std::ranges::count(hosts, one->host);
    if (may_be_opened && speed_class(*one) > speed_class(*best))
      best = one;
  }
  std::erase(hosts, best->host);
  hosts.insert(hosts.begin(), best->host);
  return fmt::to_string(fmt::join(hosts, ","));
}

} // namespace shardwire
