#pragma once

#include <string>
#include <string_view>

#include "shardwire/base/encoding/wire.hpp"

namespace shardwire {

/// The envelope of a value that travels through files and other people's channels: a mark, a
/// version and a checksum. One flipped bit in an address would read the wrong bytes with success.
struct sealed_format {
  std::string_view mark;
  uint8_t version = 1;
  std::string_view what; ///< For error messages.

  std::string seal(const std::string& body) const;
  expected<std::string_view> open(std::string_view bytes) const;
  unexpected damaged() const;

  /// The value whose encoding was sealed.
  template <class T>
  expected<T> unpack(std::string_view bytes) const {
    return open(bytes).and_then([&](std::string_view body) -> expected<T> {
      if (T value; decode(body, value))
        return value;
      return damaged();
    });
  }
};

/// 128 bits that stand for these bytes.
std::string fingerprint(std::string_view bytes);

/// The same in 64 bits. It places a store's keys, and so never changes.
uint64_t short_fingerprint(std::string_view bytes);

} // namespace shardwire
