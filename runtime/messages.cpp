#include "shardwire/runtime/messages.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

std::string endpoint_call::to_bytes() const {
  return encode(endpoint, endpoint_result{arguments}.to_bytes());
}

expected<endpoint_call> endpoint_call::from_bytes(std::string_view bytes) {
  std::string endpoint;
  std::string encoded;
  if (!decode(bytes, endpoint, encoded))
    return unexpected{unreadable_message()};
  SHARDWIRE_TRY(arguments, endpoint_result::from_bytes(encoded));
  return endpoint_call{std::move(endpoint), std::move(arguments.value)};
}

std::string endpoint_result::to_bytes() const {
  std::string bytes;
  json::to_cbor(value, bytes);
  return bytes;
}

expected<endpoint_result> endpoint_result::from_bytes(std::string_view bytes) {
  endpoint_result made;
  made.value = json::from_cbor(bytes, true, false);
  if (made.value.is_discarded())
    return unexpected{unreadable_message()};
  return made;
}

std::string to_string(const endpoint_call& call) {
  return fmt::format("{}({})", call.endpoint, excerpt(call.arguments));
}

std::string to_string(const endpoint_result& result) {
  return excerpt(result.value);
}

} // namespace shardwire
