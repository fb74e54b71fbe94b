#include "shardwire/services/store/uploads.hpp"

#include <numeric>

#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire::storage {

namespace {

const error put_has_ended{errc::cancelled, "the put has ended"};

} // namespace

owned_blob::owned_blob(volume_clients& volumes, volume_handle volume)
    : id(random_id()), volumes_(volumes), volume_(std::move(volume)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory throws here.
owned_blob::~owned_blob() {
  volumes_.free(volume_, id);
}

future<storage_map> uploads::begin(client_id writer, begin_put asked, moment run_began) {
  if (asked.places.empty())
    return failed_future<storage_map>(unreadable_message());
  auto id = asked.id;
  auto timeout = bounded_wait(duration{asked.timeout});
  auto state = std::make_shared<upload>(
      upload{.asked = std::move(asked), .begun = now(), .run_began = run_began});
  auto room = make_room(state);
  open_.insert_or_assign(
      id, open_put{writer, state, room, {*executor::current(), timeout, [this, id, timeout] {
                                           end(id, detail::timed_out(timeout));
                                         }}});
  room.on_done([this, id](const expected<storage_map>& made) {
    if (!made)
      open_.erase(id);
  });
  return room;
}

/// Each buffer, from the largest down, goes to the place that has got least so far. It sets the
/// blobs' sizes in `ends`.
storage_map uploads::place_blobs(const begin_put& asked, dims& ends) {
  const auto& sizes = asked.sizes;
  const auto& places = asked.places;
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return sizes[a] > sizes[b]; });
  storage_map map{{}, std::vector<uint32_t>(sizes.size()), dims(sizes.size())};
  ends = dims(std::min(places.size(), sizes.size()));
  for (auto buffer : order) {
    auto least = std::min_element(ends.begin(), ends.end());
    map.blob_of[buffer] = least - ends.begin();
    map.position_of[buffer] = aligned_for_any_dtype(*least);
    *least = map.position_of[buffer] + sizes[buffer];
  }
  // The writers of one value begin at different places, or their largest shards would meet.
  auto first = asked.writers > 1 && places.size() > 1 ? turn_++ : 0;
  for (size_t i = 0; i < ends.size(); ++i)
    map.blobs.push_back({places[(first + i) % places.size()]});
  return map;
}

future<storage_map> uploads::make_room(std::shared_ptr<upload> one) {
  auto& places = one->asked.places;
  const auto home = places.front().volume;
  while (true) {
    dims sizes;
    auto writable = one->readable = place_blobs(one->asked, sizes);
    one->blobs.clear();
    std::vector<future<reserved_blob>> answers;
    for (const auto& blob : writable.blobs) {
      auto id =
          one->blobs.emplace_back(std::make_unique<owned_blob>(volumes_, blob.where.volume))->id;
      answers.push_back(volumes_.ask(blob.where.volume, reserve{id, sizes[answers.size()], home}));
    }
    size_t i = 0;
    for (; i < answers.size(); ++i) {
      auto& answer = answers[i];
      auto room = co_await answer;
      const auto& where = writable.blobs[i].where;
      if (room) {
        writable.blobs[i].memory = room->writable;
        one->readable.blobs[i].memory = room->readable;
        continue;
      }
      if (places.size() == 1 || !(is_loss(room.error()) || room.error().code == errc::limit))
        co_return unexpected{at_volume(where, room.error())};
      std::erase_if(places, [&](const place& other) { return other.number == where.number; });
      break;
    }
    if (i == answers.size())
      co_return writable;
  }
}

void uploads::end(uint64_t id, const error& reason) {
  if (auto ended = open_.extract(id))
    ended.mapped().room.cancel(reason);
}

std::optional<uploads::upload> uploads::take(uint64_t id) {
  auto found = open_.find(id);
  auto state = found != open_.end() && found->second.room.done() ? found->second.state : nullptr;
  end(id, put_has_ended);
  return state ? std::optional{std::move(*state)} : std::nullopt;
}

void uploads::forget(client_id writer) {
  std::erase_if(open_, [&](const auto& entry) {
    if (entry.second.writer == writer)
      entry.second.room.cancel(put_has_ended);
    return entry.second.writer == writer;
  });
}

} // namespace shardwire::storage
