// The cases of a back end from another project. See cmake/Conformance.cmake.

#include "transport/conformance.hpp"

namespace shardwire::test {
namespace {

const conformance_case cases[] = {
    {SHARDWIRE_TEST_TRANSPORT, memory_kind::ordinary, true, SHARDWIRE_TEST_ONE_SIDED},
    {SHARDWIRE_TEST_TRANSPORT, memory_kind::shareable, true, SHARDWIRE_TEST_ONE_SIDED},
};

INSTANTIATE_TEST_SUITE_P(outside, conformance, ::testing::ValuesIn(cases),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(outside, remote_conformance, ::testing::ValuesIn(cases),
                         ::testing::PrintToStringParamName());

} // namespace
} // namespace shardwire::test
