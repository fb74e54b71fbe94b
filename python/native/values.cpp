#include "values.hpp"

#include "interpreter.hpp"

namespace shardwire::python {
namespace {

std::string text_of(nb::handle value) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr)
    throw nb::python_error{};
  return {text, static_cast<size_t>(size)};
}

json integer_of(nb::handle value) {
  if (int64_t number = 0; nb::try_cast(value, number))
    return number;
  if (uint64_t number = 0; nb::try_cast(value, number))
    return number;
  raise({errc::invalid_argument, "a number does not fit 64 bits; send it as text"});
}

} // namespace

nb::str to_text(std::string_view text) {
  auto* made = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
  if (made == nullptr)
    throw nb::python_error{};
  return nb::steal<nb::str>(made);
}

nb::bytes to_bytes(std::string_view bytes) {
  return nb::bytes{bytes.data(), bytes.size()};
}

nb::object to_python(const json& value) {
  if (value.is_object()) {
    nb::dict all;
    for (const auto& [key, one] : value.get_ref<const json::object_t&>())
      all[to_text(key)] = to_python(one);
    return all;
  }
  if (value.is_array()) {
    nb::list all;
    for (const auto& one : value)
      all.append(to_python(one));
    return all;
  }
  if (value.is_binary())
    return nb::bytes{value.get_binary().data(), value.get_binary().size()};
  if (value.is_string())
    return to_text(value.get_ref<const std::string&>());
  if (value.is_boolean())
    return nb::bool_{value.get<bool>()};
  if (value.is_number_unsigned())
    return nb::int_{value.get<uint64_t>()};
  if (value.is_number_integer())
    return nb::int_{value.get<int64_t>()};
  if (value.is_number_float())
    return nb::float_{value.get<double>()};
  return nb::none();
}

json from_python(nb::handle value, int depth) {
  constexpr int deepest = 200;
  if (depth > deepest)
    raise({errc::invalid_argument, "a value is nested more than 200 deep; flatten it"});
  auto* object = value.ptr();
  if (value.is_none())
    return nullptr;
  if (PyBool_Check(object))
    return object == Py_True;
  if (PyLong_Check(object))
    return integer_of(value);
  if (PyFloat_Check(object))
    return PyFloat_AsDouble(object);
  if (PyUnicode_Check(object))
    return text_of(value);
  if (PyBytes_Check(object)) {
    const auto* first = reinterpret_cast<const uint8_t*>(PyBytes_AsString(object));
    return json::binary({first, first + PyBytes_Size(object)});
  }
  if (PyDict_Check(object)) {
    auto all = json::object();
    for (auto [key, one] : nb::borrow<nb::dict>(value))
      all[text_of(key)] = from_python(one, depth + 1);
    return all;
  }
  if (!PyList_Check(object) && !PyTuple_Check(object))
    throw nb::type_error(
        "only numbers, text, bytes, lists and dicts can be passed here; convert the value to "
        "those");
  auto all = json::array();
  for (auto one : value)
    all.push_back(from_python(one, depth + 1));
  return all;
}

} // namespace shardwire::python
