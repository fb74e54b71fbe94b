#include "shardwire/transport/engine/batch.hpp"

#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/copy.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
#include "shardwire/transport/engine/transfer.hpp"

namespace shardwire {
namespace {

expected<void> check_item(direction way, const transfer_item& item, const geometry& remote) {
  if (!item.remote)
    return fail(errc::invalid_argument, "the handle is empty; take one from a buffer");
  if (way == direction::write && item.remote.descriptor().rights != access_rights::read_write)
    return fail(errc::access, "the buffer is read-only; have its owner expose it as writable");
  SHARDWIRE_CHECK(way == direction::read ? check_writable(item.local) : check_readable(item.local));
  if (way == direction::read)
    return check_same_elements(remote, item.local.geometry);
  if (remote.may_overlap_itself())
    return fail(errc::invalid_argument,
                "the remote destination overlaps itself; write to a handle whose elements all have "
                "different addresses");
  return check_same_elements(item.local.geometry, remote);
}

} // namespace

expected<batch> batch::prepare(direction way, std::span<const transfer_item> items) {
  SHARDWIRE_TRY(prepared, content::of(way, items));
  return batch{std::move(prepared)};
}

expected<std::shared_ptr<batch::content>> batch::content::of(direction way,
                                                             std::span<const transfer_item> items,
                                                             bool may_cast,
                                                             std::span<const cuda::context> homes) {
  auto prepared = std::make_shared<content>();
  prepared->way = way;
  prepared->pieces.reserve(items.size());
  cuda::lookup_scope once_each;
  std::map<std::pair<uint64_t, bool>, size_t> group_of_peer;
  for (const auto& item : items) {
    auto remote = item.remote.geometry();
    auto offset = remote.elements() > 0 ? remote.offset * size_of(remote.type) : 0;
    if (may_cast)
      remote.type = item.local.geometry.type;
    auto home = check_item(way, item, remote).and_then([&] {
      return homes.empty() ? cuda::context_of(item.local) : homes[prepared->pieces.size()];
    });
    if (!home)
      return unexpected{error{home.error().code, home.error().cause, to_string(item.remote.owner()),
                              item.remote.descriptor().name}};
    if (auto& all = prepared->homes;
        *home != nullptr && std::count(all.begin(), all.end(), *home) == 0)
      all.push_back(*home);
    auto& piece = prepared->pieces.emplace_back(
        transfer_piece{item.remote, cuda::with_deferred_release(item.local), offset,
                       copy_pattern::between(remote, item.local.geometry), nullptr, *home});
    prepared->bytes += remote.bytes();
    prepared->lacks_owner |= item.local.owner.use_count() == 0 && remote.bytes() > 0;
    auto [group, added] = group_of_peer.try_emplace(
        {item.remote.owner().incarnation, piece.buffer().is_on_gpu()}, group_of_peer.size());
    if (added)
      prepared->by_peer.emplace_back();
    prepared->by_peer[group->second].push_back(&piece);
  }
  return prepared;
}

int64_t batch::bytes() const {
  return content_->bytes;
}

} // namespace shardwire
