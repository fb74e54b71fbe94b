// A program of its own, since what is registered stays for the whole process.

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/backend_registry.hpp"
#include "shardwire/transport/engine/engine.hpp"
#include "support/expect.hpp"

namespace shardwire::test {
namespace {

expected<std::shared_ptr<backend>> make_nothing(const backend_context&) {
  return fail(errc::unavailable, "this host has no such device");
}

TEST(registry, refuses_names_that_are_taken_or_cannot_be_a_setting) {
  for (const char* name : {"tcp", "auto", "link"})
    EXPECT_TRUE(fails_with(register_backend(name, make_nothing), errc::invalid_argument, "taken"));
  for (const char* name : {"", "Upper", "a,b", "seventeen_letters"})
    EXPECT_TRUE(fails_with(register_backend(name, make_nothing), errc::invalid_argument, "16"));
  EXPECT_TRUE(fails_with(register_backend("empty", {}), errc::invalid_argument, "maker"));
}

TEST(registry, a_back_end_becomes_a_setting_and_is_passed_over_where_it_cannot_work) {
  settings options{.token = "registry"};
  EXPECT_TRUE(fails_with(options.set("transport", "fabric"), errc::invalid_argument, "tcp"));
  must(register_backend("fabric", make_nothing));
  EXPECT_EQ(known_backends().at(2).name, "fabric");
  EXPECT_EQ(must(engine::start(options))->transports().back(), "tcp");
  must(options.set("transport", "Fabric"));
  EXPECT_TRUE(fails_with(engine::start(options), errc::unavailable, "no such device"));
}

TEST(registry, a_maker_must_give_the_back_end_of_its_name) {
  must(register_backend("impostor", [](const backend_context& context) {
    return context.options.transport == "impostor" ? make_tcp_backend(context)
                                                   : make_nothing(context);
  }));
  EXPECT_TRUE(fails_with(engine::start({.token = "registry", .transport = "impostor"}),
                         errc::invalid_argument, "impostor"));
}

} // namespace
} // namespace shardwire::test
