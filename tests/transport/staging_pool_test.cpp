#include "shardwire/transport/executor/staging_pool.hpp"

#include "support/expect.hpp"

namespace shardwire::test {

namespace {

/// A pool of eight slots, of which only so many can really be made.
std::shared_ptr<staging_pool> pool_with_room_for(int slots) {
  return std::make_shared<staging_pool>(64, 8, 1, [slots](device_context, int64_t bytes) mutable {
    return future<slot_memory>::of(
        slots-- > 0 ? expected<slot_memory>{{must(view::allocate(dtype::u8, {bytes}))}}
                    : unexpected{error{errc::limit, "no room"}});
  });
}

TEST(staging_pool, users_share_the_slots_that_it_has_when_it_can_make_no_more) {
  auto pool = pool_with_room_for(1);
  auto held = must(pool->take(1, {}).get());
  auto* memory = held->bytes.data();
  pool->reserve(2, {});
  auto waiting = pool->take(2, {});
  EXPECT_FALSE(waiting.done());
  held.reset();
  EXPECT_EQ(must(waiting.get(std::chrono::seconds{20}))->bytes.data(), memory);
}

TEST(staging_pool, with_no_slot_at_all_every_user_gets_the_error) {
  auto pool = pool_with_room_for(0);
  pool->reserve(2, {});
  for (uint64_t user : {1, 2})
    EXPECT_TRUE(fails_with(pool->take(user, {}).get(std::chrono::seconds{20}), errc::limit));
}

} // namespace

} // namespace shardwire::test
