#pragma once

// Plain values between JSON and Python.

#include <nanobind/nanobind.h>

#include "shardwire/base/encoding/json.hpp"

namespace shardwire::python {

namespace nb = nanobind;

/// Bytes that are not UTF-8 are replaced.
nb::str to_text(std::string_view text);
nb::bytes to_bytes(std::string_view bytes);

inline std::string_view bytes_of(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

nb::object to_python(const json& value);

/// Takes None, numbers, text, bytes, lists, tuples, and dicts with text for keys.
json from_python(nb::handle value, int depth = 0);

} // namespace shardwire::python
