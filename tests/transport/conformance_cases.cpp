#include "transport/conformance.hpp"

namespace shardwire::test {
namespace {

std::vector<conformance_case> cases(bool in_one_process) {
  std::vector<conformance_case> all;
  for (auto memory : {memory_kind::ordinary, memory_kind::shareable}) {
    if (in_one_process) {
      all.push_back({"local", memory, false});
      all.push_back({"verbs", memory, false, true, true});
    }
    all.push_back({"shm", memory});
    all.push_back({"verbs", memory});
    all.push_back({"tcp", memory, true, false});
  }
  return all;
}

INSTANTIATE_TEST_SUITE_P(all, conformance, ::testing::ValuesIn(cases(true)),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(all, remote_conformance, ::testing::ValuesIn(cases(false)),
                         ::testing::PrintToStringParamName());

} // namespace
} // namespace shardwire::test
