#include "shardwire/services/sync/reader/ring_reader.hpp"

#include "shardwire/transport/executor/staging_plan.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_copy.hpp"

namespace shardwire::sync {

expected<bool> ring_reader::advance() {
  for (const auto& news : std::exchange(lease_.packed_slots, {})) {
    if (news.slot >= ring_slots || slots_[news.slot].content == nullptr)
      return unexpected{unreadable_message()};
    SHARDWIRE_TRY(ring, handle::from_bytes(news.ring));
    slots_[news.slot].ring = std::move(ring);
  }
  bool is_done = true;
  for (uint32_t index = 0; index < ring_slots; ++index) {
    SHARDWIRE_CHECK(drain(index));
    auto& one = slots_[index];
    if (one.content == nullptr && next_ < chunks_.size()) {
      one.content = &chunks_[next_++];
      lease_.send(pack{0, index, one.content->parts});
      ++context_.report.moved.requests;
    }
    is_done = is_done && one.content == nullptr;
  }
  return is_done;
}

expected<void> ring_reader::drain(uint32_t index) {
  auto& one = slots_[index];
  if (!one.ring)
    return {};
  if (!one.read)
    return start_read(index);
  if (!one.read->done())
    return {};
  SHARDWIRE_TRY(moved, one.read->get());
  const auto& [parts, targets, bytes, runs] = *one.content;
  if (one.landing && !one.scatter) {
    std::vector<conversion> work;
    work.reserve(parts.size());
    for (size_t i = 0; i < parts.size(); ++i)
      work.push_back({dense_at(*one.landing, parts[i].position, parts[i].type, parts[i].from.shape),
                      targets[i]});
    one.scatter =
        context_.box.watch(convert_in_background(context_.box.transfers(), std::move(work)));
  }
  if (one.scatter && !one.scatter->done())
    return {};
  if (one.scatter)
    SHARDWIRE_CHECK(one.scatter->get());
  moved.useful_bytes = 0; // A landing read also has the gaps between parts.
  for (const auto& target : targets)
    moved.useful_bytes += target.geometry.bytes();
  context_.report.moved.add(moved);
  context_.report.packed_bytes += moved.useful_bytes;
  one = {};
  return {};
}

expected<void> ring_reader::start_read(uint32_t index) {
  auto& one = slots_[index];
  const auto& [parts, targets, bytes, runs] = *one.content;
  std::vector<transfer_item> items;
  auto add = [&](int64_t position, view local) -> expected<void> {
    auto packed = geometry::dense(local.geometry.type, local.geometry.shape);
    packed.offset = (index * lease_.to().about().slot_bytes + position) / size_of(packed.type);
    SHARDWIRE_TRY(remote, one.ring->with(std::move(packed)));
    items.push_back({std::move(remote), std::move(local)});
    return {};
  };
  if (needs_landing(lease_.to().about().where.transport, bytes, runs)) {
    SHARDWIRE_TRY(landing, context_.landing.take(context_.target));
    if (!landing)
      return {};
    one.landing = landing;
    SHARDWIRE_CHECK(add(0, landing->with(geometry::dense(dtype::u8, {bytes}))));
  }
  for (size_t i = 0; !one.landing && i < parts.size(); ++i)
    SHARDWIRE_CHECK(add(parts[i].position, targets[i]));
  one.read = context_.box.watch(context_.box.transfers().read(items, context_.limits()));
  return {};
}

void ring_reader::cancel(const error& reason) {
  for (const auto& one : slots_)
    if (one.read)
      one.read->cancel(reason);
}

bool ring_reader::is_transferring() const {
  return std::any_of(slots_.begin(), slots_.end(),
                     [](const slot& one) { return one.read && !one.read->done(); });
}

bool ring_reader::is_quiet() const {
  return !is_transferring() && std::all_of(slots_.begin(), slots_.end(), [](const slot& one) {
    return !one.scatter || one.scatter->done();
  });
}

} // namespace shardwire::sync
