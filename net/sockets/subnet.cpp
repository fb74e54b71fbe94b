#include "shardwire/net/sockets/subnet.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <bit>
#include <string>

#include "shardwire/base/encoding/text.hpp"

namespace shardwire {

std::optional<ip_address> parse_ip_address(std::string_view text) {
  auto mapped = (text.find(':') == std::string_view::npos ? "::ffff:" : "") + std::string{text};
  ip_address address{};
  return ::inet_pton(AF_INET6, mapped.c_str(), address.data()) == 1 ? std::optional{address}
                                                                    : std::nullopt;
}

int common_bits(const ip_address& left, const ip_address& right) {
  auto [own, other] = std::ranges::mismatch(left, right);
  return 8 * static_cast<int>(own - left.begin()) +
         (own == left.end() ? 0 : std::countl_zero(static_cast<uint8_t>(*own ^ *other)));
}

std::optional<subnet> subnet::parse(std::string_view text) {
  auto parts = split(text, '/');
  auto address = parse_ip_address(parts.front());
  auto bits = parts.size() == 2 ? parse_integer(parts.back()).value_or(-1) : -1;
  int most = text.find(':') == std::string_view::npos ? 32 : 128;
  if (!address || bits < 0 || bits > most)
    return std::nullopt;
  return subnet{*address, static_cast<int>(bits) + 128 - most};
}

} // namespace shardwire
