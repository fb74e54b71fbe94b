#include "shardwire/actors/buffers/advertisement.hpp"

#include <algorithm>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {

template <>
struct wire_fields<binding> {
  static void apply(auto& self, auto& visit) {
    visit(self.name, self.global_shape, self.region.offset, self.region.shape, self.buffer,
          self.memory);
  }
};

std::string advertisement::to_bytes() const {
  std::vector<std::string> encoded;
  encoded.reserve(handles.size());
  for (const auto& one : handles)
    encoded.push_back(one.to_bytes());
  return encode(encoded, bindings);
}

expected<advertisement> advertisement::from_bytes(std::string_view bytes) {
  advertisement result;
  std::vector<std::string> encoded;
  if (!decode(bytes, encoded, result.bindings) ||
      std::any_of(result.bindings.begin(), result.bindings.end(),
                  [&](const binding& one) { return one.buffer >= encoded.size(); }))
    return fail(errc::protocol, "the manifest is unreadable; run one release on both sides");
  for (const auto& one : encoded) {
    SHARDWIRE_TRY(parsed, handle::from_bytes(one));
    result.handles.push_back(std::move(parsed));
  }
  return result;
}

} // namespace shardwire
