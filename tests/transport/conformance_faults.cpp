// Quiet memory, stale handles, local faults and strangers.

#include <sys/wait.h>

#include "shardwire/transport/engine/engine_core.hpp"
#include "transport/conformance.hpp"

namespace shardwire::test {
namespace {

constexpr int64_t mebibyte = 1 << 20;

/// Poisons memory, lets anything that is still in flight land, and says whether the poison is
/// whole.
bool stays_quiet(const view& memory, const std::function<void()>& meanwhile) {
  auto poison = bytes_of(filled(memory, 666));
  meanwhile();
  std::this_thread::sleep_for(50ms);
  return bytes_of(memory) == poison;
}

TEST_P(conformance, a_dropped_buffer_is_stale_for_reads_and_writes) {
  auto warm = expose({5000}, 1, access_rights::read_write);
  auto cold = expose({5000}, 2, access_rights::read_write);
  auto empty = expose({0}, 2, access_rights::read_write);
  auto other = expose({5000}, 3);
  must(own->write(warm, make_like(warm, 4)).get());
  for (const auto& remote : {warm, cold, empty}) {
    auto before = owner->content(remote);
    owner->drop(remote);
    EXPECT_TRUE(fails_with(own->write(remote, make_like(remote)).get(), errc::stale_handle));
    EXPECT_TRUE(
        fails_with(own->read(remote, make_like(remote)).get(), errc::stale_handle, "weights"));
    EXPECT_EQ(owner->content(remote), before);
    EXPECT_TRUE(reads_as(other, 3));
  }
}

TEST_P(conformance, a_handle_stays_stale_when_its_memory_and_id_are_reused) {
  auto old = expose({5000}, 1);
  ASSERT_TRUE(reads_as(old, 1));
  owner->drop(old);
  owner->free(old);
  ASSERT_TRUE(eventually([&] { return owner->is_released(old); }));
  auto fresh = expose({5000}, 2);
  ASSERT_EQ(fresh.descriptor().id, old.descriptor().id);
  EXPECT_TRUE(fails_with(own->read(old, make_like(old)).get(), errc::stale_handle));
  EXPECT_TRUE(reads_as(fresh, 2));
}

TEST_P(conformance, a_drop_during_a_transfer_fails_it) {
  for (auto way : {direction::read, direction::write}) {
    auto remote = expose({mebibyte}, 1, access_rights::read_write);
    std::vector<transfer_item> items(lengthy(), {remote, make_like(remote)});
    auto before = bytes_moved();
    auto result = own->post(must(batch::prepare(way, items)));
    ASSERT_TRUE(eventually([&] { return bytes_moved() > before; }));
    owner->drop(remote);
    owner->free(remote);
    EXPECT_TRUE(fails_with(result.get(), errc::stale_handle));
    EXPECT_TRUE(eventually([&] { return owner->is_released(remote); }));
  }
}

TEST_P(remote_conformance, bytes_that_change_after_a_drop_never_arrive_with_success) {
  auto source = expose({mebibyte + 1}, 1);
  for (int i = 0; i < 5; ++i) // So that a socket's buffers grow to hold all of it.
    ASSERT_TRUE(reads_as(source, 1));
  auto target = make_like(source);
  auto result = own->read(source, target);
  own->core().loop->run_and_wait([&] {
    std::this_thread::sleep_for(100ms);
    owner->drop(source);
    owner->refill(source, 2);
  });
  if (result.get())
    EXPECT_TRUE(bytes_of(target) == bytes_of(make_like(source, 1)));
  else
    EXPECT_TRUE(fails_with(result.get(), errc::stale_handle));
}

TEST_P(conformance, a_stale_read_does_not_fail_its_neighbours) {
  auto gone = expose({5000}, 1);
  auto live = expose({6 * mebibyte}, 2);
  ASSERT_TRUE(reads_as(gone, 1));
  owner->drop(gone);
  owner->free(gone);
  auto target = make_like(live);
  auto lost = make_like(gone);
  auto innocent = own->read(live, target);
  EXPECT_TRUE(fails_with(own->read(gone, lost).get(), errc::stale_handle));
  must(innocent.get());
  EXPECT_TRUE(bytes_of(target) == bytes_of(make_like(live, 2)));
}

TEST_P(conformance, memory_is_quiet_after_a_cancel_or_a_deadline) {
  auto remote = expose({mebibyte}, 1);
  auto target = make_like(remote);
  auto next_read_works = [&] { EXPECT_TRUE(reads_as(remote, 1)); };
  auto cancelled = start_endless(direction::read, remote, target);
  cancelled.cancel();
  EXPECT_TRUE(fails_with(cancelled.get(), errc::cancelled));
  EXPECT_TRUE(stays_quiet(target, next_read_works));
  EXPECT_TRUE(fails_with(start_endless(direction::read, remote, target, {30ms}).get(),
                         errc::deadline, to_string(remote.owner())));
  EXPECT_TRUE(stays_quiet(target, next_read_works));
  EXPECT_TRUE(fails_with(start_endless(direction::read, remote, target).get(1ms), errc::deadline));
  EXPECT_TRUE(stays_quiet(target, next_read_works));
}

TEST_P(conformance, a_cancelled_write_reads_no_more_and_never_overtakes_the_next) {
  auto remote = expose({mebibyte}, 1, access_rights::read_write);
  auto source = make_like(remote, 1);
  auto cancelled = start_endless(direction::write, remote, source);
  cancelled.cancel();
  EXPECT_TRUE(fails_with(cancelled.get(), errc::cancelled));
  filled(source, 666);
  EXPECT_TRUE(reads_as(remote, 1));

  cancelled = start_endless(direction::write, remote, source);
  cancelled.cancel();
  EXPECT_TRUE(fails_with(cancelled.get(), errc::cancelled));
  must(own->write(remote, make_like(remote, 2)).get());
  std::this_thread::sleep_for(50ms);
  EXPECT_TRUE(reads_as(remote, 2));
}

TEST_P(conformance, a_transfer_holds_its_memory_until_the_result_and_no_longer) {
  auto remote = expose({mebibyte}, 1);
  auto target = make_like(remote);
  std::weak_ptr<void> watched = target.owner;
  auto result = start_endless(direction::read, remote, std::exchange(target, {}));
  EXPECT_FALSE(watched.expired());
  result.cancel();
  EXPECT_TRUE(fails_with(result.get(), errc::cancelled));
  EXPECT_TRUE(eventually([&] { return watched.expired(); }));
}

TEST_P(conformance, the_end_of_the_engine_fails_what_is_pending) {
  auto remote = expose({mebibyte}, 1);
  auto target = make_like(remote);
  auto result = start_endless(direction::read, remote, target);
  own.reset();
  ASSERT_TRUE(result.done());
  EXPECT_TRUE(fails_with(result.get(), errc::cancelled, "ended"));
  EXPECT_TRUE(stays_quiet(target, [] {}));
}

TEST_P(conformance, a_forked_child_still_has_its_memory) {
  if (on_gpu())
    GTEST_SKIP() << "CUDA does not survive a fork";
  auto memory = make(dtype::u8, {mebibyte});
  auto exposed = must(own->expose(memory));
  auto child = ::fork();
  if (child == 0)
    ::_exit(memory.data<uint8_t>()[mebibyte / 2]);
  int status = 0;
  ::waitpid(child, &status, 0);
  ASSERT_TRUE(WIFEXITED(status));
  EXPECT_EQ(WEXITSTATUS(status), memory.data<uint8_t>()[mebibyte / 2]);
}

TEST_P(remote_conformance, a_frozen_owner_costs_only_a_deadline) {
  auto remote = expose({mebibyte}, 1);
  agent healthy{options};
  auto other = healthy.expose(GetParam().memory, dtype::u8, {100}, 2);
  auto target = make_like(remote);
  owner->freeze();
  EXPECT_TRUE(fails_with(own->read(remote, target, {100ms}).get(), errc::deadline));
  EXPECT_TRUE(reads_as(other, 2));
  EXPECT_TRUE(stays_quiet(target, [&] {
    owner->resume();
    EXPECT_TRUE(reads_as(remote, 1));
  }));

  auto under_way = start_endless(direction::read, remote, target);
  owner->freeze();
  EXPECT_TRUE(fails_with(under_way.get(50ms), errc::deadline));
  EXPECT_TRUE(stays_quiet(target, [&] {
    owner->resume();
    EXPECT_TRUE(reads_as(remote, 1));
  }));
}

TEST_P(remote_conformance, a_dead_owner_fails_only_its_own_transfers) {
  auto remote = expose({mebibyte}, 1);
  agent healthy{options};
  auto other = healthy.expose(GetParam().memory, dtype::u8, {100}, 2);
  auto under_way = start_endless(direction::read, remote, make_like(remote));
  owner->kill();
  EXPECT_TRUE(fails_with(under_way.get(60s), errc::peer_lost, to_string(remote.owner())));
  EXPECT_TRUE(fails_with(own->read(remote, make_like(remote)).get(), errc::peer_lost, "weights"));
  EXPECT_TRUE(reads_as(other, 2));
}

TEST_P(remote_conformance, a_handle_is_stale_after_its_owner_restarts_on_the_same_port) {
  auto old = expose({5000}, 1);
  ASSERT_TRUE(reads_as(old, 1));
  owner->kill();
  options.listen = to_string(old.owner().endpoints.front());
  owner = std::make_unique<agent>(options);
  auto fresh = expose({5000}, 2);
  EXPECT_TRUE(fails_with(own->read(old, make_like(old)).get(), errc::stale_handle, "restarted"));
  EXPECT_TRUE(reads_as(fresh, 2));
}

TEST_P(remote_conformance, memory_is_not_reused_while_a_frozen_writer_can_reach_it) {
  auto memory = make(dtype::u8, {mebibyte});
  // Stands for an allocator: it hands the memory to someone else the moment it is released.
  std::atomic<bool> reused = false;
  auto lent = memory;
  lent.owner = {memory.data(), [&](void*) {
                  filled(memory, 666);
                  reused = true;
                }};
  auto exposed = must(own->expose(std::exchange(lent, {}), {access_rights::read_write}));
  owner->start_writing(exposed.handle(), 1, lengthy(), peers_memory());
  ASSERT_TRUE(eventually([&] { return owner->counter("bytes_moved") > 0; }));
  owner->freeze();
  exposed.drop();
  std::this_thread::sleep_for(100ms);
  owner->resume();
  EXPECT_TRUE(fails_with(owner->finish(), errc::stale_handle));
  ASSERT_TRUE(eventually([&] { return reused.load(); }));
  std::this_thread::sleep_for(50ms);
  EXPECT_TRUE(bytes_of(memory) == bytes_of(make(dtype::u8, {mebibyte}, 666)));
}

TEST_P(remote_conformance, a_killed_writer_lets_go_of_the_memory) {
  auto memory = make(dtype::u8, {mebibyte});
  std::weak_ptr<void> watched = memory.owner;
  auto exposed = must(own->expose(std::exchange(memory, {}), {access_rights::read_write}));
  owner->start_writing(exposed.handle(), 1, 1, peers_memory());
  must(owner->finish());
  owner->freeze();
  exposed.drop();
  owner->kill();
  EXPECT_TRUE(eventually([&] { return watched.expired(); }));
  EXPECT_TRUE(eventually([&] {
    auto now = own->statistics(); // A GPU's idle allocations stay registered.
    return now.registered_bytes == (on_gpu() ? now.idle_registered_bytes : 0);
  }));
}

TEST_P(remote_conformance, another_token_gets_nothing) {
  auto remote = expose({100}, 1);
  options.token = "another";
  auto stranger = must(engine::start(options));
  auto target = make_like(remote);
  EXPECT_TRUE(stays_quiet(target, [&] {
    EXPECT_TRUE(fails_with(stranger->read(remote, target).get(), errc::auth, "SHARDWIRE_TOKEN"));
  }));
  EXPECT_TRUE(reads_as(remote, 1));
}

} // namespace
} // namespace shardwire::test
