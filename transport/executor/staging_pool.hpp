#pragma once

#include <list>
#include <map>
#include <mutex>

#include "shardwire/transport/buffers/buffer.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire {

struct slot_memory {
  view bytes;
  std::byte* on_device = nullptr; ///< Where a GPU sees the same bytes, if they are pinned for one.
  buffer exposed;                 ///< Set if peers read them.
};

/// It goes back to its pool with the last copy.
using staging_slot = std::shared_ptr<const slot_memory>;

/// A bounded number of equal slots for bytes that are on their way: between a GPU and the host, in
/// a publisher's rings, or before a cast. Slots are made when they are first needed. Thread-safe.
class staging_pool : public std::enable_shared_from_this<staging_pool> {
public:
  /// Makes the memory of one or more slots for the device that `take` or `reserve` names.
  using allocator = std::function<future<slot_memory>(device_context, int64_t bytes)>;

  /// How many slots one transfer keeps busy, so that its steps overlap.
  static constexpr int64_t window = 4;

  /// No user, such as a peer that freezes, gets more than `share` of the `count` slots. One that
  /// finds none free has up to `at_once` made, from one allocation.
  staging_pool(int64_t bytes, int64_t count, int64_t share, allocator allocate, int64_t at_once = 1)
      : slot_bytes(bytes),
        count_(count),
        share_(share),
        at_once_(at_once),
        allocate_(std::move(allocate)) {}

  const int64_t slot_bytes;

  future<staging_slot> take(uint64_t user, device_context home);

  /// Makes slots ahead of their use, until there are so many or the pool is full.
  void reserve(int64_t count, device_context home);

  /// Whether somebody waits who has none.
  bool is_starving_someone();

  int64_t bytes();

private:
  struct waiter {
    uint64_t user = 0;
    device_context home;
    promise<staging_slot> result;
  };

  void serve();
  void make_slots(const waiter& first, int64_t count);
  void hand_over(const waiter& to, const expected<slot_memory>& memory);
  void take_back(std::optional<uint64_t> user, const expected<slot_memory>& memory);

  const int64_t count_;
  const int64_t share_;
  const int64_t at_once_;
  const allocator allocate_;
  std::mutex mutex_;
  int64_t made_ = 0;
  int64_t reserving_ = 0; ///< Of those, how many are being made for no one yet.
  bool is_short_ = false; ///< Making one has failed, so waiters do with the others for now.
  std::vector<slot_memory> free_;
  std::map<uint64_t, int64_t> taken_;
  std::list<waiter> waiting_;
};

} // namespace shardwire
