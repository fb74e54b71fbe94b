#pragma once

// A message of one of several kinds: the kind's index in a byte, and then its fields.

#include <variant>

#include "shardwire/base/encoding/wire.hpp"

namespace shardwire {

template <class Variant>
std::string encode_variant(const Variant& message) {
  return std::visit(
      [&](const auto& one) { return encode(static_cast<uint8_t>(message.index()), one); }, message);
}

template <class Variant, size_t Index = 0>
expected<Variant> decode_variant(std::string_view bytes) {
  if constexpr (Index < std::variant_size_v<Variant>) {
    if (bytes.empty() || static_cast<uint8_t>(bytes.front()) != Index)
      return decode_variant<Variant, Index + 1>(bytes);
    if (std::variant_alternative_t<Index, Variant> message; decode(bytes.substr(1), message))
      return Variant{std::move(message)};
  }
  return unexpected{unreadable_message()};
}

} // namespace shardwire
