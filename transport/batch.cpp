#include "shardwire/transport/batch.hpp"

#include <unordered_map>

#include "shardwire/tensor/copy.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/transfer.hpp"

namespace shardwire {
namespace {

expected<void> check_item(direction way, const transfer_item& item) {
  if (!item.remote)
    return fail(errc::invalid_argument, "the handle is empty; take one from a buffer");
  if (way == direction::write && item.remote.descriptor().rights != access_rights::read_write)
    return fail(errc::access, "the buffer is read-only; have its owner expose it as writable");
  if (item.remote.descriptor().device.kind != device_kind::cpu)
    return fail(errc::unavailable, "no back end moves GPU memory; expose a copy on the host");
  SHARDWIRE_CHECK(way == direction::read ? check_target(item.local) : check_source(item.local));
  const auto& remote = item.remote.geometry();
  if (way == direction::read)
    return check_same_elements(remote, item.local.geometry);
  if (remote.may_overlap_itself())
    return fail(errc::invalid_argument, "the remote destination overlaps itself; use a dense one");
  return check_same_elements(item.local.geometry, remote);
}

} // namespace

expected<batch> batch::prepare(direction way, std::span<const transfer_item> items) {
  auto prepared = std::make_shared<content>();
  prepared->way = way;
  prepared->pieces.reserve(items.size());
  std::unordered_map<uint64_t, size_t> group_of_peer;
  for (const auto& item : items) {
    if (auto fine = check_item(way, item); !fine)
      return unexpected{error{fine.error().code, fine.error().cause, to_string(item.remote.owner()),
                              item.remote.descriptor().name}};
    const auto& remote = item.remote.geometry();
    auto& piece = prepared->pieces.emplace_back(transfer_piece{
        item.remote, item.local, remote.elements() > 0 ? remote.offset * size_of(remote.type) : 0,
        copy_pattern::between(remote, item.local.geometry)});
    prepared->bytes += remote.bytes();
    auto [group, added] =
        group_of_peer.emplace(item.remote.owner().incarnation, group_of_peer.size());
    if (added)
      prepared->by_peer.emplace_back();
    prepared->by_peer[group->second].push_back(&piece);
  }
  return batch{std::move(prepared)};
}

int64_t batch::bytes() const {
  return content_->bytes;
}

} // namespace shardwire
