#include "shardwire/cli/doctor/doctor_gpus.hpp"

#include <iostream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/cuda/sharing.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {
namespace {

json route(const std::string& name, const std::string& reason) {
  return {{"route", name}, {"reason", reason}};
}

json on_this_host(const settings& options, const view& memory) {
  if (!options.gpu_ipc)
    return route("staging", "gpu_ipc is off");
  auto exported = cuda::export_allocations(range_of(memory)).get();
  return exported ? route("ipc", "its memory can be exported")
                  : route("staging", exported.error().cause);
}

expected<json> across_hosts(settings options, const view& memory) {
  options.transport = "verbs";
  bool has_nic = engine::start(options).has_value();
  options.transport = has_nic ? "verbs" : "tcp";
  SHARDWIRE_TRY(owner, engine::start(options));
  SHARDWIRE_TRY(reader, engine::start(options));
  SHARDWIRE_TRY(word, view::allocate(dtype::u64, {}));
  auto sent = *word.data<uint64_t>() = random_id();
  SHARDWIRE_CHECK(owner->convert(word, memory).get());
  *word.data<uint64_t>() = 0;
  SHARDWIRE_TRY(exposed, owner->expose(memory));
  SHARDWIRE_CHECK(reader->read(exposed.handle(), word).get(options.connect_timeout));
  if (*word.data<uint64_t>() != sent)
    return fail(errc::io, "a test transfer gave other bytes; report this as a bug");
  auto figures = owner->statistics().gpu;
  std::string reason = has_nic ? "a test transfer succeeded" : "there is no RDMA NIC";
  for (const auto& [name, why] : figures.why_not)
    reason += fmt::format("; no {}: {}", name, why);
  bool is_direct = reader->statistics().gpu.bytes_by_route.contains("rdma");
  return route(is_direct ? figures.registrations_by_route.begin()->first : "staging", reason);
}

expected<json> describe_gpu(const settings& options, int index) {
  SHARDWIRE_TRY(facts, cuda::describe(index));
  SHARDWIRE_TRY(memory, allocate_on_gpu(index, dtype::u64, {}));
  SHARDWIRE_TRY(far, across_hosts(options, memory));
  return json{{"index", index},
              {"name", facts.name},
              {"pci", facts.pci},
              {"bytes", facts.bytes},
              {"bar1_bytes", facts.bar1_bytes > 0 ? json(facts.bar1_bytes) : json{}},
              {"on_this_host", on_this_host(options, memory)},
              {"across_hosts", far}};
}

/// Streams that share a hardware queue wait for each other's work.
std::optional<std::string> warning_about_queues() {
  constexpr int usual_queues = 8;
  const char* given = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  auto queues = given != nullptr ? std::strtol(given, nullptr, 10) : 0;
  if (queues < 1 || queues >= usual_queues)
    return std::nullopt;
  return fmt::format(
      "CUDA_DEVICE_MAX_CONNECTIONS is {}, so a transfer may wait behind unrelated kernels, and end "
      "only after its deadline; raise it to {} or more, or start transfers while the GPU is idle",
      queues, usual_queues);
}

} // namespace

json describe_gpus(const settings& options) {
  auto count = gpu_count();
  json result{{"devices", json::array()}};
  if (!count)
    result["problem"] = count.error().cause;
  else if (auto warning = warning_about_queues())
    result["warning"] = *warning;
  for (int index = 0; index < count.value_or(0); ++index) {
    auto one = describe_gpu(options, index);
    result["devices"].push_back(one ? *one
                                    : json{{"index", index}, {"problem", one.error().cause}});
  }
  return result;
}

void print_gpus(const json& gpus) {
  std::cout << "GPUs\n";
  if (auto problem = gpus.value("problem", ""); !problem.empty())
    std::cout << "  none: " << problem.substr(0, problem.find(';')) << '\n';
  for (const auto& one : gpus["devices"]) {
    if (one.contains("problem")) {
      std::cout << fmt::format("  {}  {}\n", one.value("index", 0), one.value("problem", ""));
      continue;
    }
    std::cout << fmt::format(
        "  {}  {}, {}, BAR1 {}\n", one.value("index", 0), one.value("name", ""),
        format_bytes(one["bytes"]),
        one["bar1_bytes"].is_null() ? "unknown" : format_bytes(one["bar1_bytes"]));
    for (auto [key, label] :
         {std::pair{"on_this_host", "on this host"}, {"across_hosts", "across hosts"}})
      std::cout << fmt::format("     {}  {:<8} {}\n", label, one[key].value("route", ""),
                               one[key].value("reason", ""));
  }
  if (auto warning = gpus.value("warning", ""); !warning.empty())
    std::cout << "  warning: " << warning << '\n';
}

} // namespace shardwire
