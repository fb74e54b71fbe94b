#include "link_end.hpp"

namespace shardwire::test {

namespace {

using namespace std::chrono_literals;

TEST(link, a_small_request_overtakes_bulk_on_another_lane) {
  link_end first;
  link_end second;
  first.ask(second, "");
  size_t unsent = 0;
  must(start_on(*first.own->core().loop, [&] {
         auto link = first.links().link_to(second.own->self());
         link->send(topic::calls, std::string(64 << 20, 'x'), 0, 7);
         auto answer = first.request(second, "ping");
         answer.on_done([&unsent, link](const auto&) { unsent = link->unsent_bytes(); });
         return answer;
       }).get(20s));
  EXPECT_GT(unsent, 60 << 20);
}

TEST(link, messages_that_wait_to_be_written_together_leave_even_if_their_sender_ends) {
  /// An executor that is ending, and so runs none of its tasks.
  struct ending_sender : executor {
    ending_sender() { current_ = this; }
    ~ending_sender() override { current_ = nullptr; }
    void post(task work) override { dropped.push_back(std::move(work)); }
    std::shared_ptr<void> schedule(duration, task) override { return nullptr; }
    std::shared_ptr<executor> share() override { return nullptr; }

    std::vector<task> dropped;
  };
  link_end first;
  link_end second;
  first.ask(second, "");
  std::string heard;
  promise<void> heard_all;
  second.own->core().loop->run_and_wait([&] {
    second.links().serve(topic::actors, {[&](const link_ptr&, uint64_t, std::string& text) {
                           if ((heard += text).size() == 3)
                             heard_all.set({});
                           return true;
                         }});
  });
  link_ptr link;
  first.own->core().loop->run_and_wait([&] { link = first.links().link_to(second.own->self()); });
  {
    ending_sender sender;
    for (const auto* text : {"a", "b", "c"})
      link->send(topic::actors, text, 0, 1);
    EXPECT_GT(link->unsent_bytes(), 0);
  }
  must(heard_all.get_future().get(20s));
  EXPECT_EQ(heard, "abc");
}

TEST(link, a_tcp_peer_that_is_read_and_called_costs_two_descriptors) {
  link_end reader;
  link_end owner;
  auto word = filled(must(view::allocate(dtype::i64, {1})), 1);
  auto tensor = filled(must(view::allocate(dtype::u8, {256 << 10})), 1);
  auto counter = must(owner.own->expose(word, {access_rights::read_write}));
  auto exposed = must(owner.own->expose(tensor));
  auto before = open_descriptors();
  must(reader.own->read(exposed.handle(), must(view::allocate(dtype::u8, {256 << 10}))).get());
  must(reader.own->fetch_add(counter.handle(), 1).get());
  EXPECT_EQ(reader.ask(owner, "abc"), "3");
  EXPECT_EQ(owner.ask(reader, "ab"), "2");
  EXPECT_EQ(open_descriptors() - before, 2 * 2) << "both ends are in this process";
}

TEST(link, unused_ones_are_closed_as_they_grow_in_number_and_open_again_on_demand) {
  link_end caller;
  std::vector<link_end> peers(40);
  auto before = open_descriptors();
  for (int round = 0; round < 3; ++round)
    for (const auto& one : peers)
      ASSERT_EQ(caller.ask(one, "abc"), "3");
  EXPECT_TRUE(eventually([&] { return open_descriptors() - before <= 2 * int64_t{20}; }));
}

} // namespace

} // namespace shardwire::test
