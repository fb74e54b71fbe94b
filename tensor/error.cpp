#include "shardwire/tensor/error.hpp"

#include <fmt/format.h>

namespace shardwire {

error mismatch_of(std::vector<std::string> names, const std::string& cause) {
  error made{errc::mismatch, cause, {}, names.front()};
  if (names.size() > 1)
    made.cause += fmt::format(" (as for {} more tensors)", names.size() - 1);
  made.tensors = std::move(names);
  return made;
}

} // namespace shardwire
