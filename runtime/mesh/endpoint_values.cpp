#include "shardwire/runtime/mesh/endpoint_values.hpp"

#include <fmt/ranges.h>

#include "shardwire/base/fail.hpp"

namespace shardwire::detail {

expected<std::vector<json>> order_arguments(const std::vector<std::string>& parameters,
                                            json arguments) {
  std::vector<json> values;
  // Handles and meshes are objects too, with one key such as "$handle".
  if (arguments.is_object() &&
      !(arguments.size() == 1 && arguments.begin().key().starts_with('$'))) {
    if (parameters.empty() && !arguments.empty())
      return fail(errc::invalid_argument, "it takes no arguments; leave them out");
    SHARDWIRE_CHECK(check_keys(arguments, parameters));
    for (const auto& name : parameters)
      values.push_back(std::move(arguments[name]));
  } else if (arguments.is_array()) {
    values = std::move(arguments.get_ref<json::array_t&>());
  } else if (!arguments.is_null()) {
    values.push_back(std::move(arguments));
  }
  if (values.size() > parameters.size())
    return fail(
        errc::invalid_argument,
        "it takes ({}) and was given {} values; pass one for each parameter, or give them by name",
        fmt::join(parameters, ", "), values.size());
  values.resize(parameters.size());
  return values;
}

void refuse_argument(const std::string& name, const json& value, const std::string& problem) {
  if (value.is_null())
    throw bad_argument{
        make_failure(errc::invalid_argument, "{0} is missing; write {{\"{0}\": VALUE}}", name)};
  // Without nlohmann's own prefix, such as "[json.exception.type_error.302] ".
  auto start = problem.starts_with("[json.") ? problem.find(' ') + 1 : 0;
  throw bad_argument{make_failure(errc::invalid_argument, "{} is {}; {}", name, excerpt(value),
                                  problem.substr(start))};
}

} // namespace shardwire::detail
