#include "shardwire/services/store/uploads.hpp"

#include <numeric>

#include "shardwire/services/sync/buffer_set.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire::storage {

owned_blob::owned_blob(switchboard& lines, volume_handle volume)
    : id(random_id()), lines_(lines), volume_(std::move(volume)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only an empty variant throws, and this makes none.
owned_blob::~owned_blob() {
  lines_.request_with_retry(volume_, free_blob{id}, [](bool) {});
}

void uploads::begin(const switchboard::caller& from, begin_put asked, moment run_began) {
  if (asked.places.empty())
    return lines_.refuse(from, unreadable_message());
  auto deadline = now() + bounded_wait(duration{asked.timeout});
  next_deadline_ = std::min(next_deadline_, deadline);
  auto& one = open_[asked.id];
  auto home = asked.places.front().volume;
  one = {from, std::move(asked), deadline, std::move(home)};
  one.begun = now();
  one.run_began = run_began;
  place_blobs(one);
}

/// Each buffer, from the largest down, goes to the place that has got least so far.
void uploads::place_blobs(upload& one) {
  const auto& sizes = one.asked.sizes;
  const auto& places = one.asked.places;
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return sizes[a] > sizes[b]; });
  storage_map map{{}, std::vector<uint32_t>(sizes.size()), dims(sizes.size())};
  dims ends(std::min(places.size(), sizes.size()));
  for (auto buffer : order) {
    auto least = std::min_element(ends.begin(), ends.end());
    map.blob_of[buffer] = least - ends.begin();
    map.position_of[buffer] = aligned_for_any_dtype(*least);
    *least = map.position_of[buffer] + sizes[buffer];
  }
  // The writers of one value begin at different places, or their largest shards would meet.
  auto first = one.asked.writers > 1 && places.size() > 1 ? turn_++ : 0;
  one.blobs.clear();
  one.unanswered = ends.size();
  ++one.attempt;
  for (size_t i = 0; i < ends.size(); ++i) {
    const auto& where = places[(first + i) % places.size()];
    map.blobs.push_back({where});
    one.blobs.push_back(std::make_unique<owned_blob>(lines_, where.volume));
    lines_.ask(where.volume, reserve{one.blobs.back()->id, ends[i], one.home},
               [this, id = one.asked.id, attempt = one.attempt, i](const auto& room) {
                 hear(id, attempt, i, room);
               });
  }
  one.readable = one.writable = map;
  if (one.unanswered == 0)
    lines_.answer(one.from, one.writable);
}

void uploads::hear(uint64_t id, uint64_t attempt, size_t index,
                   const expected<reserve::reply>& room) {
  auto found = open_.find(id);
  if (found == open_.end() || found->second.attempt != attempt)
    return;
  auto& one = found->second;
  auto where = one.writable.blobs[index].where;
  auto& places = one.asked.places;
  if (room) {
    one.writable.blobs[index].memory = room->writable;
    one.readable.blobs[index].memory = room->readable;
    if (--one.unanswered == 0)
      lines_.answer(one.from, one.writable);
  } else if (places.size() > 1 && (is_loss(room.error()) || room.error().code == errc::limit)) {
    std::erase_if(places, [&](const place& other) { return other.number == where.number; });
    place_blobs(one);
  } else {
    lines_.refuse(one.from, at_volume(where, room.error()));
    open_.erase(found);
  }
}

std::optional<uploads::upload> uploads::take(uint64_t id) {
  auto ended = open_.extract(id);
  if (ended && ended.mapped().unanswered > 0)
    lines_.refuse(ended.mapped().from, {errc::cancelled, "the put has ended"});
  if (!ended || ended.mapped().unanswered > 0)
    return std::nullopt;
  return std::move(ended.mapped());
}

void uploads::forget(line_id line) {
  std::erase_if(open_, [&](const auto& entry) { return entry.second.from.line == line; });
}

void uploads::advance() {
  if (next_deadline_ == moment::max() || !box_.is_due(next_deadline_))
    return;
  next_deadline_ = moment::max();
  std::erase_if(open_, [&](const auto& entry) {
    const auto& one = entry.second;
    if (!box_.is_due(one.deadline)) {
      next_deadline_ = std::min(next_deadline_, one.deadline);
      return false;
    }
    for (const auto& [where, memory] : one.writable.blobs)
      if (memory.empty())
        lines_.refuse(one.from, at_volume(where, detail::timed_out(duration{one.asked.timeout})));
    return true;
  });
}

} // namespace shardwire::storage
