#include "shardwire/tensor/limits.hpp"

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<void> check_name(std::string_view name) {
  if (name.size() <= max_name_bytes)
    return {};
  return fail(errc::invalid_argument, "the name {} has {} bytes and the limit is {}; shorten it",
              excerpt(name.substr(0, 100)), name.size(), max_name_bytes);
}

expected<void> check_tensor_count(size_t count) {
  if (count <= max_tensors)
    return {};
  return fail(errc::invalid_argument, "there are more than {} tensors; divide or stack them",
              max_tensors);
}

} // namespace shardwire
