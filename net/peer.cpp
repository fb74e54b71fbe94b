#include "shardwire/net/peer.hpp"

#include <charconv>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<endpoint> endpoint::parse(std::string_view text) {
  auto host = trim(text);
  std::optional<int64_t> port = 0;
  auto colon = host.rfind(':');
  if (colon != std::string_view::npos && colon > 0 &&
      (host[colon - 1] == ']' || host.find(':') == colon)) {
    port = parse_integer(host.substr(colon + 1));
    host = host.substr(0, colon);
  }
  if (host.starts_with('[') && host.ends_with(']'))
    host = host.substr(1, host.size() - 2);
  if (host.empty() || !port || *port < 0 || *port > UINT16_MAX)
    return fail(errc::invalid_argument, "'{}' is not an address; write HOST or HOST:PORT", text);
  return endpoint{std::string{host}, static_cast<uint16_t>(*port)};
}

bool endpoint::is_loopback() const {
  return host.starts_with("127.") || host == "::1" || host == "localhost";
}

expected<peer_id> peer_id::parse(std::string_view text) {
  peer_id peer;
  auto parts = split(text, '/');
  for (auto part : split(parts.front(), ',')) {
    SHARDWIRE_TRY(where, endpoint::parse(part));
    if (where.port == 0)
      return fail(errc::invalid_argument, "address '{}' has no port; write HOST:PORT", part);
    peer.endpoints.push_back(where);
  }
  if (parts.size() > 1) {
    const auto* end = parts[1].data() + parts[1].size();
    auto parsed = std::from_chars(parts[1].data(), end, peer.incarnation, 16);
    if (parts.size() > 2 || parsed.ec != std::errc{} || parsed.ptr != end)
      return fail(errc::invalid_argument, "'{}' is not an address; write HOST:PORT", text);
  }
  return peer;
}

std::string to_string(const endpoint& where) {
  bool ipv6 = where.host.find(':') != std::string::npos;
  return fmt::format("{}:{}", ipv6 ? "[" + where.host + "]" : where.host, where.port);
}

std::string to_string(const peer_id& peer) {
  std::string text;
  for (const auto& where : peer.endpoints)
    text += (text.empty() ? "" : ",") + to_string(where);
  return peer.incarnation == 0 ? text : fmt::format("{}/{:016x}", text, peer.incarnation);
}

error proof_of_end(errc code, std::string cause) {
  error failure{code, std::move(cause)};
  failure.is_peer_gone = true;
  return failure;
}

} // namespace shardwire
