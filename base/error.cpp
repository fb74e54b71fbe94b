#include "shardwire/base/error.hpp"

#include <system_error>

#include "shardwire/base/fail.hpp"

namespace shardwire {

error::error(errc kind, std::string reason, std::string peer_address, std::string tensor_name)
    : code(kind),
      cause(std::move(reason)),
      peer(std::move(peer_address)),
      tensor(std::move(tensor_name)) {}

error::error(const error& other) = default;
error::error(error&& other) noexcept = default;
error& error::operator=(const error& other) = default;
error& error::operator=(error&& other) noexcept = default;
error::~error() = default;

std::string_view to_string(errc code) {
  switch (code) {
    case errc::invalid_argument: return "invalid_argument";
    case errc::stale_handle: return "stale_handle";
    case errc::peer_lost: return "peer_lost";
    case errc::deadline: return "deadline";
    case errc::cancelled: return "cancelled";
    case errc::access: return "access";
    case errc::auth: return "auth";
    case errc::plan: return "plan";
    case errc::unavailable: return "unavailable";
    case errc::limit: return "limit";
    case errc::io: return "io";
    case errc::protocol: return "protocol";
    case errc::not_found: return "not_found";
    case errc::actor: return "actor";
    case errc::unknown_outcome: return "unknown_outcome";
    case errc::version_gone: return "version_gone";
    case errc::mismatch: return "mismatch";
  }
  return "unknown";
}

std::string to_string(const error& failure) {
  std::string line;
  if (!failure.tensor.empty())
    line += fmt::format("tensor '{}': ", failure.tensor);
  if (!failure.peer.empty())
    line += fmt::format("{}{}: ", failure.peer.starts_with("rank ") ? "" : "peer ", failure.peer);
  return line + failure.cause;
}

std::string errno_text(int number) {
  return std::generic_category().message(number);
}

} // namespace shardwire
