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

std::string to_bytes(const request& message) {
  return encode_variant(message);
}

std::string to_bytes(const reply& message) {
  return encode_variant(message);
}

expected<request> parse_request(std::string_view bytes) {
  return decode_variant<request>(bytes);
}

expected<reply> parse_reply(std::string_view bytes) {
  return decode_variant<reply>(bytes);
}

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

std::string actor_name(const publisher_handle& lease_server) {
  return lease_server.id != 0 ? fmt::format("shardwire.weights/{:016x}", lease_server.id)
                        : "shardwire.publisher/" + lease_server.name;
}

} // namespace sync
} // namespace shardwire
