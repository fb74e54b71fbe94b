#pragma once

#include <algorithm>
#include <utility>

#include "shardwire/base/encoding/wire.hpp"

namespace shardwire {

/// Writes the fields of a message as text for a person. Bytes and long lists are left out.
class wire_printer {
public:
  template <class... Ts>
  void operator()(const Ts&... values) {
    [[maybe_unused]] const char* separator = "";
    ((text += std::exchange(separator, ", "), put(values)), ...);
  }

  std::string text;

private:
  void put(const std::string& value) {
    constexpr size_t longest = 100;
    bool is_plain = std::ranges::all_of(value, [](char one) { return one >= ' ' && one <= '~'; });
    text += is_plain && value.size() <= longest ? "'" + value + "'"
                                                : "<" + std::to_string(value.size()) + " bytes>";
  }

  template <class T>
  void put(const std::optional<T>& value) {
    value ? put(*value) : void(text += "none");
  }

  template <class T>
  void put(const T& value) {
    constexpr size_t most_items = 8;
    if constexpr (wire_scalar<T>) {
      text += std::to_string(static_cast<int64_t>(value));
    } else if constexpr (!std::ranges::range<T>) {
      text += '(';
      if constexpr (requires { value.second; })
        (*this)(value.first, value.second);
      else
        wire_fields<T>::apply(value, *this);
      text += ')';
    } else if (value.size() > most_items) {
      text += "<" + std::to_string(value.size()) + " items>";
    } else {
      text += '[';
      for (const char* separator = ""; const auto& item : value) {
        text += std::exchange(separator, ", ");
        put(static_cast<const typename T::value_type&>(item));
      }
      text += ']';
    }
  }
};

template <class T>
std::string text_of_fields(const T& value) {
  wire_printer printer;
  printer(value);
  return printer.text;
}

} // namespace shardwire
