// Notifications, atomics, locality, and resources that must come back.

#include "shardwire/transport/engine/engine_core.hpp"
#include "transport/conformance.hpp"

namespace shardwire::test {
namespace {

TEST_P(conformance, a_write_notifies_its_owner_once_all_of_it_has_landed) {
  auto memory = make(dtype::u8, {3 << 20});
  std::mutex mutex;
  std::vector<std::pair<write_notice, std::string>> heard;
  auto exposed = must(
      own->expose(memory, {access_rights::read_write, "inbox", [&](const write_notice& notice) {
                             std::lock_guard lock{mutex};
                             heard.emplace_back(notice, bytes_of(memory));
                           }}));
  auto other = GetParam().separate_process ? must(engine::start(options)) : nullptr;
  auto& writer = other ? *other : *own;
  auto source = make_like(exposed.handle(), 1);
  must(writer.write(exposed.handle(), make_like(exposed.handle(), 2)).get());
  must(writer.write(exposed.handle(), source, {.notification = 7}).get());
  EXPECT_TRUE(fails_with(writer.read(exposed.handle(), source, {.notification = 8}).get(),
                         errc::invalid_argument));
  exposed.drop();
  EXPECT_TRUE(fails_with(writer.write(exposed.handle(), source, {.notification = 9}).get(),
                         errc::stale_handle));
  std::lock_guard lock{mutex};
  ASSERT_EQ(heard.size(), 1);
  EXPECT_EQ(heard[0].first.name, "inbox");
  EXPECT_EQ(heard[0].first.tag, 7);
  EXPECT_EQ(heard[0].first.writer, writer.self().incarnation);
  EXPECT_TRUE(heard[0].second == bytes_of(source));
}

TEST_P(conformance, atomics_from_several_engines_lose_no_update) {
  auto words = owner->expose(GetParam().memory, dtype::i64, {3}, 1, access_rights::read_write);
  auto word = must(words.slice(0, 1, 2));
  auto before = owner->content(words);
  auto start = must(own->fetch_add(word, 0).get());
  EXPECT_EQ(must(own->compare_swap(word, start + 1, 5).get()), start);
  EXPECT_EQ(must(own->compare_swap(word, start, 0).get()), start);

  auto other = must(engine::start(options));
  std::vector<future<uint64_t>> additions;
  additions.reserve(200);
  for (int i = 0; i < 200; ++i)
    additions.push_back((i % 2 == 0 ? own : other)->fetch_add(word, 1));
  std::set<uint64_t> seen;
  for (const auto& one : additions)
    seen.insert(must(one.get()));
  EXPECT_EQ(seen.size(), 200);
  EXPECT_EQ(must(own->fetch_add(word, -200).get()), 200);
  EXPECT_EQ(owner->content(words), before.replace(8, 8, 8, '\0'));
}

TEST_P(conformance, atomics_refuse_what_is_not_one_live_writable_word) {
  auto words = owner->expose(GetParam().memory, dtype::u64, {2}, 1, access_rights::read_write);
  auto fixed = owner->expose(GetParam().memory, dtype::u64, {}, 1);
  EXPECT_TRUE(fails_with(own->fetch_add(words, 1).get(), errc::invalid_argument, "slice"));
  EXPECT_TRUE(fails_with(own->fetch_add(expose({1}, 1), 1).get(), errc::invalid_argument, "U8"));
  EXPECT_TRUE(fails_with(own->fetch_add(fixed, 1).get(), errc::access, "read-only"));
  owner->drop(words);
  EXPECT_TRUE(fails_with(own->fetch_add(must(words.slice(0, 0, 1)), 1).get(), errc::stale_handle,
                         "weights"));
}

TEST_P(remote_conformance, an_atomic_is_applied_at_most_once_and_says_when_it_cannot_tell) {
  auto word = owner->expose(GetParam().memory, dtype::u64, {}, 1, access_rights::read_write);
  owner->freeze();
  EXPECT_TRUE(fails_with(own->fetch_add(word, 100, 50ms).get(), errc::deadline))
      << "it was never sent";
  owner->resume();
  auto start = must(own->fetch_add(word, 0).get());
  EXPECT_EQ(start, *on_host(dtype::u64, {}, 1).data<uint64_t>());
  owner->freeze();
  EXPECT_TRUE(fails_with(own->fetch_add(word, 1, 1s).get(), errc::unknown_outcome, "fetch_add 0"));
  owner->resume();
  EXPECT_EQ(must(own->fetch_add(word, 0).get()), start + 1);
}

TEST_P(remote_conformance, a_write_that_timed_out_never_lands_on_a_later_atomic) {
  auto words = owner->expose(GetParam().memory, dtype::u64, {512}, 1, access_rights::read_write);
  auto word = must(words.slice(0, 0, 1));
  auto source = make_like(words, 1);
  must(own->write(words, source).get());
  auto start = must(own->fetch_add(word, 0).get());
  owner->freeze();
  std::vector<future<transfer_report>> writes;
  writes.reserve(6);
  for (int i = 0; i < 6; ++i)
    writes.push_back(own->write(words, source, {100ms}));
  for (const auto& one : writes)
    EXPECT_TRUE(one.get() || fails_with(one.get(), errc::deadline));
  auto addition = own->fetch_add(word, 1);
  std::this_thread::sleep_for(50ms);
  owner->resume();
  EXPECT_EQ(must(addition.get()), start);
  std::this_thread::sleep_for(50ms);
  EXPECT_EQ(must(own->fetch_add(word, 0).get()), start + 1);
}

TEST_P(conformance, locality_is_what_a_transfer_then_uses) {
  auto remote = expose({5 << 20}, 1);
  auto found = must(own->locate(remote.owner()).get());
  auto kind = options.transport == "local" ? reach::same_process
              : options.transport == "shm" ? reach::direct
                                           : reach::network;
  EXPECT_EQ(found.kind, kind) << found.reason;
  EXPECT_EQ(found.transport, options.transport);
  EXPECT_FALSE(found.reason.empty());
  EXPECT_GT(found.parallelism, 0);
  auto moved = must(own->read(remote, make_like(remote)).get());
  if (on_gpu()) { // A GPU's copies have sizes of their own.
    EXPECT_TRUE(moved.bytes_by_transport.contains(found.transport));
    return;
  }
  EXPECT_EQ(moved.requests, (moved.useful_bytes + found.chunk_bytes - 1) / found.chunk_bytes);
  EXPECT_EQ(own->statistics().connections, 1);
  EXPECT_EQ(must(own->locate(std::vector{remote.owner(), own->self()}).get()).all_direct(),
            kind != reach::network);
}

TEST_P(conformance, a_bad_key_fails_one_operation_and_innocent_work_goes_on) {
  if (options.transport != "verbs")
    GTEST_SKIP() << options.transport << " has no keys that a NIC could refuse";
  auto remote = expose({6 << 20}, 1, access_rights::read_write);
  auto sink = expose({6 << 20}, 2, access_rights::read_write);
  if (remote.descriptor().routes.empty())
    GTEST_SKIP() << "staged memory has no keys";
  auto forged = std::make_shared<buffer_descriptor>(remote.descriptor());
  for (auto& key : forged->routes.at(0).extents.at(0).keys)
    key += 0x100000;
  auto bad = must(must(handle::make(forged, remote.geometry())).slice(0, 0, 100));
  auto target = make_like(remote);
  auto source = make_like(sink, 3);
  auto scratch = make_like(bad);
  must(own->write(sink, make_like(sink)).get());
  auto moved = bytes_moved();
  auto reading = own->read(std::vector<transfer_item>(4, {remote, target}));
  auto writing = own->write(std::vector<transfer_item>(4, {sink, source}));
  ASSERT_TRUE(eventually([&] { return bytes_moved() > moved; }));
  EXPECT_TRUE(fails_with(own->read(bad, scratch).get(), errc::access, "weights"));
  must(reading.get());
  must(writing.get());
  EXPECT_GT(own->statistics().retries, 0);
  EXPECT_TRUE(bytes_of(target) == bytes_of(make_like(remote, 1)));
  EXPECT_TRUE(owner->content(sink) == bytes_of(source));
}

TEST_P(conformance, ten_thousand_abandoned_buffers_leave_nothing_behind) {
  if (on_gpu())
    GTEST_SKIP() << "allocations and slots stay registered; gpu_test counts what must come back";
  ASSERT_TRUE(owner->read(must(own->expose(make(dtype::u8, {8}))).handle()));
  ASSERT_TRUE(eventually([&] { return own->statistics().registered_bytes == 0; }));
  // The first buffer's descriptors are closed by other threads, a little after its registration.
  auto descriptors = open_descriptors();
  do
    std::this_thread::sleep_for(200ms);
  while (std::exchange(descriptors, open_descriptors()) != open_descriptors());
  auto pinned = pinned_bytes();
  // The double looks through all of its keys at each call.
  std::vector<buffer> buffers(nics && GetParam().memory == memory_kind::ordinary ? 300 : 10000);
  for (auto& one : buffers)
    one = must(own->expose(make(dtype::u8, {256})));
  auto last = buffers.back().handle();
  ASSERT_TRUE(owner->read(last));
  EXPECT_GT(own->statistics().registered_bytes, 0);
  EXPECT_EQ(pinned_bytes() > pinned, has_nic() && !nics);
  buffers.clear();
  EXPECT_TRUE(eventually([&] {
    return own->statistics().registered_bytes == 0 && open_descriptors() == descriptors &&
           pinned_bytes() == pinned;
  })) << open_descriptors() - descriptors
      << " descriptors, " << pinned_bytes() - pinned << " bytes";
  EXPECT_TRUE(fails_with(owner->read(last), errc::stale_handle));
}

TEST_P(remote_conformance, idle_registrations_end_with_their_engine) {
  auto kept = allocate(memory_kind::shareable, dtype::u8, {1000});
  must(own->expose(kept));
  auto map = own->core().segments; // As a thread has it while it frees a segment.
  own.reset();
  counters left;
  map->add_counters(left);
  EXPECT_EQ(left.registered_bytes, 0);
}

TEST_P(remote_conformance, a_killed_holder_leaves_nothing_behind) {
  if (on_gpu())
    GTEST_SKIP() << "allocations and slots stay registered; gpu_test counts what must come back";
  auto descriptors = open_descriptors();
  auto pinned = pinned_bytes();
  auto exposed = must(own->expose(make(dtype::u8, {1 << 20}), {access_rights::read_write}));
  ASSERT_TRUE(reads_as(expose({100}, 1), 1));
  owner->start_writing(exposed.handle(), 1, lengthy());
  ASSERT_TRUE(eventually([&] { return owner->counter("bytes_moved") > 0; }));
  owner.reset();
  exposed = {};
  --descriptors; // The agent's own socket.
  EXPECT_TRUE(eventually([&] {
    return open_descriptors() == descriptors && pinned_bytes() == pinned;
  })) << open_descriptors() - descriptors
      << " descriptors, " << pinned_bytes() - pinned << " bytes";
  EXPECT_EQ(own->statistics().quarantined_buffers, 0);
}

} // namespace
} // namespace shardwire::test
