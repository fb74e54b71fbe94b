#include "shardwire/base/settings.hpp"

#include "support/expect.hpp"
#include "support/scoped_variable.hpp"
#include "support/temp_folder.hpp"

namespace shardwire::test {
namespace {

TEST(settings, the_shipped_file_has_the_defaults) {
  EXPECT_EQ(must(settings::from_environment()).describe(), settings{}.describe());
  EXPECT_FALSE(settings{.token = "secret"}.describe().contains("token"));
}

TEST(settings, a_file_gives_way_to_variables) {
  temp_folder folder;
  scoped_variable config{"SHARDWIRE_CONFIG", folder.write("s.json", R"(// ours
    {"transport": "TCP", "timeout": 1.5, "rails": 2, "registration_budget": "1.5 GiB", "indirect_keys": true})")};
  scoped_variable rails{"SHARDWIRE_RAILS", " 3 "};
  scoped_variable from_kubernetes{"SHARDWIRE_PORT", "tcp://192.0.2.1:80"};
  scoped_variable unrelated{"SHARDWIRE_BIN", "x"};
  auto found = must(settings::from_environment());
  EXPECT_EQ(found, (settings{.transport = "tcp",
                             .timeout = std::chrono::milliseconds{1500},
                             .registration_budget = 3LL << 29,
                             .rails = 3,
                             .indirect_keys = true}));
  settings again;
  for (const auto& [key, text] : found.describe())
    must(again.set(key, text));
  EXPECT_EQ(again, found);
  EXPECT_EQ(must(settings::from_environment(folder.write("other.json", "{}"))).transport, "auto");
}

TEST(settings, mistakes_name_their_source_and_the_mend) {
  temp_folder folder;
  auto refused = [&](const std::string& text, const std::string& words) {
    return fails_with(settings::from_environment(folder.write("s.json", text)),
                      errc::invalid_argument, words);
  };
  EXPECT_TRUE(
      refused(R"({"gid_idx": 3})", R"(s.json: unknown key "gid_idx"; did you mean "gid_index"?)"));
  EXPECT_TRUE(refused(R"({"traffic_class": 256})", "from 0 to 255"));
  EXPECT_TRUE(refused(R"({"timeout": "5ms"})", "seconds"));
  EXPECT_TRUE(refused(R"({"registration_budget": "1,5 GB"})", "16 GiB"));
  EXPECT_TRUE(refused(R"({"nics": ["a"]})", "give it text"));
  EXPECT_TRUE(refused("{\n,}", "line 2"));
  EXPECT_TRUE(
      fails_with(settings{}.set("lisen", "x"), errc::invalid_argument, "did you mean listen?"));
  auto leaky = settings::from_environment(folder.write("s.json", R"({"token": "hunter2)"));
  EXPECT_EQ(leaky.error().cause.find("hunter2"), std::string::npos);
  for (auto [typo, meant] : {std::pair{"SHARDWIRE_TRANSPROT", "TRANSPORT"},
                             {"SHARDWIRE_NIC", "NICS"},
                             {"SHARDWIRE_BUDGET", "REGISTRATION_BUDGET"},
                             {"SHARDWIRE_CONFG", "CONFIG"}}) {
    scoped_variable variable{typo, "1"};
    EXPECT_TRUE(refused("{}", std::string{"did you mean SHARDWIRE_"} + meant + "?"));
  }
}

} // namespace
} // namespace shardwire::test
