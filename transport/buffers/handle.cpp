#include "shardwire/transport/buffers/handle.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

constexpr sealed_format format{"SWH", 1, "handle"};

bool covers(const buffer_route& route, int64_t size) {
  auto left = static_cast<uint64_t>(size);
  for (const auto& part : route.extents) {
    if (part.length == 0 || part.length > left || part.base + part.length < part.base)
      return false;
    left -= part.length;
  }
  return left == 0 && route.guard.length == sizeof(uint64_t) && route.guard.base % 8 == 0;
}

} // namespace

handle::handle() : geometry_(geometry::dense(dtype::u8, {0})) {
  static const auto nothing = std::make_shared<const buffer_descriptor>();
  buffer_ = nothing;
}

expected<handle> handle::make(std::shared_ptr<const buffer_descriptor> buffer,
                              shardwire::geometry layout) {
  SHARDWIRE_TRY(hull, layout.hull());
  if (hull.begin < 0 || hull.end > buffer->size)
    return fail_tensor(errc::access, buffer->name,
                       "bytes {} to {} lie outside its buffer of {} bytes; slice within its shape",
                       hull.begin, hull.end, buffer->size);
  return handle{std::move(buffer), std::move(layout)};
}

std::string handle::to_bytes() const {
  return format.seal(encode(*buffer_, geometry_));
}

expected<handle> handle::from_bytes(std::string_view bytes) {
  SHARDWIRE_TRY(body, format.open(bytes));
  auto buffer = std::make_shared<buffer_descriptor>();
  shardwire::geometry layout;
  bool whole = decode(body, *buffer, layout) && buffer->size >= 0;
  for (const auto& route : buffer->routes)
    whole = whole && covers(route, buffer->size);
  if (!whole)
    return format.damaged();
  return make(std::move(buffer), std::move(layout));
}

expected<handle> handle::slice(size_t dimension, int64_t start, int64_t stop, int64_t step) const {
  SHARDWIRE_TRY(part, geometry_.slice(dimension, start, stop, step));
  return handle{buffer_, std::move(part)};
}

expected<handle> handle::block(const dims& first, const dims& size) const {
  SHARDWIRE_TRY(part, geometry_.block(first, size));
  return handle{buffer_, std::move(part)};
}

expected<handle> handle::transpose(size_t first, size_t second) const {
  SHARDWIRE_TRY(turned, geometry_.transpose(first, second));
  return handle{buffer_, std::move(turned)};
}

} // namespace shardwire
