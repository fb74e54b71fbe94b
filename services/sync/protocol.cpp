#include "shardwire/services/sync/protocol.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

template <>
struct wire_fields<binding_form> {
  static void apply(auto& self, auto& visit) {
    visit(self.global_shape, self.region.offset, self.region.shape, self.memory, self.kind,
          self.is_narrowed);
  }
};

template <>
struct wire_fields<catalog_entry> {
  static void apply(auto& self, auto& visit) {
    visit(self.name, self.form, self.buffer, self.offset);
  }
};

namespace sync {

std::string encode_entries(const catalog& contents) {
  return encode(contents.forms, contents.entries, contents.ties);
}

expected<catalog> decode_entries(std::string_view bytes,
                                 std::shared_ptr<const catalog::name_list> names) {
  catalog result{std::move(names)};
  if (!decode(bytes, result.forms, result.entries, result.ties) || !result.is_well_formed())
    return unexpected{unreadable_message()};
  return result;
}

std::string actor_name(const publisher_handle& source) {
  return source.id != 0 ? fmt::format("shardwire.weights/{:016x}", source.id)
                        : "shardwire.publisher/" + source.name;
}

} // namespace sync
} // namespace shardwire
