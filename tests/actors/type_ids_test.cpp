#include <caf/io/middleman.hpp>
#include <gtest/gtest.h>

#include "shardwire/actors/compat.hpp"

// Only CAF 1.x has a table of ids.
#if SHARDWIRE_CAF_1

#include <caf/detail/make_meta_object.hpp>

CAF_BEGIN_TYPE_ID_BLOCK(free_ids, 9000)
CAF_ADD_ATOM(free_ids, unclaimed_atom)
CAF_END_TYPE_ID_BLOCK(free_ids)

CAF_BEGIN_TYPE_ID_BLOCK(taken_ids, 9010)
CAF_ADD_ATOM(taken_ids, before_the_clash_atom)
CAF_ADD_ATOM(taken_ids, clashing_atom)
CAF_END_TYPE_ID_BLOCK(taken_ids)

namespace shardwire::test {
namespace {

TEST(TypeIds, AClashIsNamedAndDoesNotAbort) {
  caf::actor_system_config config;
  for (int round = 0; round < 2; ++round)
    compat::register_types<caf::id_block::free_ids, caf::io::middleman>(config);
  EXPECT_EQ(compat::clash_of_type_ids<caf::id_block::free_ids>(), "");
  EXPECT_EQ(caf::query_type_name(9000), "unclaimed_atom");

  // As an application's block in another source file would.
  const std::array theirs{caf::detail::make_meta_object<int32_t>("their_type")};
  caf::detail::set_global_meta_objects(9011, {theirs.data(), theirs.size()});
  compat::register_types<caf::id_block::taken_ids, caf::io::middleman>(config);
  EXPECT_EQ(compat::clash_of_type_ids<caf::id_block::taken_ids>(),
            "CAF type id 9011 belongs to their_type");
}

} // namespace
} // namespace shardwire::test

#endif
