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
    all.push_back({"libfabric", memory, true, false});
    all.push_back({"tcp", memory, true, false});
  }
  all.push_back({.transport = "tcp",
                 .memory = memory_kind::ordinary,
                 .one_sided = false,
                 .is_encrypted = true});
  if (in_one_process) {
    all.push_back({"local", memory_kind::gpu, false, true, false, "copy"});
    all.push_back({"verbs", memory_kind::gpu_mapped, false, true, true, "dma_buf"});
    all.push_back({"verbs", memory_kind::gpu, false, true, true, "peermem", "no_dma_buf,peermem"});
    all.push_back({"verbs", memory_kind::gpu, false, false, true, "staged", "no_dma_buf"});
  }
  all.push_back({"shm", memory_kind::gpu, true, true, false, "ipc"});
  all.push_back({"shm", memory_kind::gpu_mapped, true, true, false, "ipc_mapped"});
  all.push_back({"shm", memory_kind::gpu_private, true, false, false, "staged"});
  all.push_back({"verbs", memory_kind::gpu, true, false, false, "any"});
  all.push_back({"libfabric", memory_kind::gpu, true, false, false, "staged"});
  all.push_back({"tcp", memory_kind::gpu, true, false, false, "staged"});
  return all;
}

INSTANTIATE_TEST_SUITE_P(all, conformance, ::testing::ValuesIn(cases(true)),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(all, remote_conformance, ::testing::ValuesIn(cases(false)),
                         ::testing::PrintToStringParamName());

} // namespace
} // namespace shardwire::test
