#include "shardwire/base/encoding/sealed.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

std::string checksum(std::string_view bytes) {
  return encode(short_fingerprint(bytes));
}

} // namespace

std::string sealed_format::seal(const std::string& body) const {
  auto bytes = std::string{mark} + encode(version) + body;
  return bytes + checksum(bytes);
}

expected<std::string_view> sealed_format::open(std::string_view bytes) const {
  const size_t head = mark.size() + 1;
  constexpr size_t tail = sizeof(uint64_t);
  if (!bytes.starts_with(mark) || bytes.size() < head + tail)
    return fail(errc::invalid_argument, "these bytes are not a {}; pass what to_bytes gave", what);
  if (auto found = static_cast<uint8_t>(bytes[mark.size()]); found != version)
    return fail(errc::protocol,
                "the {} has format {} and this build reads format {}; upgrade Shardwire here", what,
                found, version);
  auto covered = bytes.substr(0, bytes.size() - tail);
  if (bytes.substr(covered.size()) != checksum(covered))
    return damaged();
  return covered.substr(head);
}

unexpected sealed_format::damaged() const {
  return fail(errc::invalid_argument, "the {} is damaged or cut short; send it again", what);
}

std::string fingerprint(std::string_view bytes) {
  auto hash = XXH3_128bits(bytes.data(), bytes.size());
  return encode(uint64_t{hash.low64}, uint64_t{hash.high64});
}

uint64_t short_fingerprint(std::string_view bytes) {
  return XXH64(bytes.data(), bytes.size(), 0);
}

} // namespace shardwire
