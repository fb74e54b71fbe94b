#pragma once

// The little-endian encoding of handles and of every frame on Shardwire's own sockets.

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shardwire/base/error.hpp"

namespace shardwire {

/// Raised whenever two builds could no longer talk to each other.
inline constexpr uint32_t wire_version = 6;

/// A struct is encoded as the members that its `fields(self, visit)` passes to `visit`.
template <class T>
struct wire_fields {
  static void apply(auto& self, auto& visit) { T::fields(self, visit); }
};

template <>
struct wire_fields<error> {
  static void apply(auto& self, auto& visit) {
    visit(self.code, self.cause, self.peer, self.tensor, self.tensors, self.is_peer_gone);
  }
};

template <class T>
concept wire_scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

/// Appends values to `bytes`, in the form that `wire_reader` reads.
class wire_writer {
public:
  template <class... Ts>
  void operator()(const Ts&... values) {
    (put(values), ...);
  }

  std::string bytes;

private:
  void put(const std::string& text) {
    put(static_cast<uint32_t>(text.size()));
    bytes += text;
  }

  template <class T>
  void put(const std::vector<T>& items) {
    put(static_cast<uint32_t>(items.size()));
    for (const auto& item : items)
      put(item);
  }

  void put(const std::vector<bool>& flags) {
    put(static_cast<uint32_t>(flags.size()));
    auto first = bytes.size();
    bytes.resize(first + (flags.size() + 7) / 8);
    for (size_t i = 0; i < flags.size(); ++i)
      if (flags[i])
        reinterpret_cast<uint8_t&>(bytes[first + i / 8]) |= 1U << i % 8;
  }

  template <class T>
  void put(const std::optional<T>& item) {
    put(item.has_value());
    if (item)
      put(*item);
  }

  template <class Key, class T>
  void put(const std::map<Key, T>& items) {
    put(static_cast<uint32_t>(items.size()));
    for (const auto& [key, item] : items)
      (*this)(key, item);
  }

  template <class T>
  void put(const T& value) {
    if constexpr (wire_scalar<T>)
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    else
      wire_fields<T>::apply(value, *this);
  }
};

/// Never reads past its input, and never allocates for an announced length.
class wire_reader {
public:
  explicit wire_reader(std::string_view bytes) : rest_(bytes) {}

  template <class... Ts>
  bool operator()(Ts&... values) {
    (take(values), ...);
    return good_;
  }

  bool at_end() const { return rest_.empty(); }

private:
  std::string_view take_bytes(size_t count) {
    good_ = good_ && count <= rest_.size();
    auto taken = rest_.substr(0, good_ ? count : 0);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void take(std::string& text) {
    uint32_t size = 0;
    take(size);
    text = take_bytes(size);
  }

  void take(bool& flag) {
    uint8_t value = 0;
    take(value);
    flag = value != 0;
  }

  template <class T>
  void take(std::vector<T>& items) {
    uint32_t size = 0;
    take(size);
    items.clear();
    while (good_ && items.size() < size)
      take(items.emplace_back());
  }

  void take(std::vector<bool>& flags) {
    uint32_t size = 0;
    take(size);
    auto bits = take_bytes((size_t{size} + 7) / 8);
    flags.resize(good_ ? size : 0);
    for (size_t i = 0; i < flags.size(); ++i)
      flags[i] = (static_cast<uint8_t>(bits[i / 8]) >> i % 8 & 1) != 0;
  }

  template <class T>
  void take(std::optional<T>& item) {
    bool present = false;
    take(present);
    item.reset();
    if (present)
      take(item.emplace());
  }

  template <class Key, class T>
  void take(std::map<Key, T>& items) {
    uint32_t size = 0;
    take(size);
    items.clear();
    for (Key key{}; size > 0 && (*this)(key); --size)
      take(items[key]);
  }

  template <class T>
  void take(T& value) {
    if constexpr (wire_scalar<T>) {
      if (auto taken = take_bytes(sizeof value); good_)
        std::memcpy(&value, taken.data(), sizeof value);
      if constexpr (requires { is_known_value(value); }) { // For an enum that indexes a table.
        good_ = good_ && is_known_value(value);
        value = good_ ? value : T{};
      }
    } else {
      wire_fields<T>::apply(value, *this);
    }
  }

  std::string_view rest_;
  bool good_ = true;
};

template <class... Ts>
std::string encode(const Ts&... values) {
  wire_writer writer;
  writer(values...);
  return std::move(writer.bytes);
}

/// Whether `bytes` is exactly these values.
template <class... Ts>
[[nodiscard]] bool decode(std::string_view bytes, Ts&... values) {
  wire_reader reader{bytes};
  return reader(values...) && reader.at_end();
}

inline error unreadable_message() {
  return {errc::protocol,
          "its message is unreadable; install the same release of Shardwire on both sides"};
}

template <class T>
expected<T> decode_as(std::string_view bytes) {
  if (T value{}; decode(bytes, value))
    return value;
  return unexpected{unreadable_message()};
}

/// Decodes scalars from the end of `bytes`, and cuts them off. A trailer costs a large message no
/// copy, which a header would.
template <wire_scalar... Ts>
[[nodiscard]] bool take_suffix(std::string& bytes, Ts&... values) {
  constexpr size_t size = (sizeof(Ts) + ...);
  if (bytes.size() < size ||
      !decode(std::string_view{bytes}.substr(bytes.size() - size), values...))
    return false;
  bytes.resize(bytes.size() - size);
  return true;
}

} // namespace shardwire
