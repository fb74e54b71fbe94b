#include "shardwire/runtime/keeper/rank_specs.hpp"

#include <fmt/format.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/runtime/keeper/binding.hpp"
#include "shardwire/services/run.hpp"

namespace shardwire {

std::map<int64_t, process_spec> rank_specs(const keeper_job& job, const keeper_orders& orders,
                                           const std::function<void(const std::string&)>& warn) {
  const auto& record = job.record;
  auto count = record.shape.ranks() / std::ssize(record.keepers);
  auto given = job.environment;
  auto lookup = [&](const std::string& name) {
    return given.contains(name) ? given[name].c_str() : std::getenv(name.c_str());
  };
  auto gpus = find_gpus("/", lookup("CUDA_VISIBLE_DEVICES"));
  auto bindings = bind_ranks(static_cast<int>(count), gpus, allowed_cpus(), job.bind);
  if (job.is_on_slurm && record.has_rank_per_gpu() && std::ssize(gpus) < count)
    warn(
        fmt::format("Slurm gave {} NVIDIA GPUs to the {} ranks on {}; ask for more with "
                    "--gpus-per-node, in a partition that has them",
                    gpus.size(), count, own_host_name()));
  for (const auto& [key, value] : orders.settings)
    given.try_emplace("SHARDWIRE_" + to_upper(key), value);
  given.try_emplace("SHARDWIRE_CONFIG", "");
  if (lookup("PYTHONUNBUFFERED") == nullptr)
    given["PYTHONUNBUFFERED"] = "1";
  if (bindings.front().device >= 0 && lookup("CUDA_DEVICE_ORDER") == nullptr)
    given["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID";
  given["SHARDWIRE_TOKEN"] = orders.token;
  given["SHARDWIRE_KEEPER"] = to_string(record.keepers[orders.index]);
  given["SHARDWIRE_MESH"] = to_string(record.shape);
  for (const auto& [name, value] : detail::run_variables_of_mesh(record.id))
    given[name] = value;
  const char* near = lookup("SHARDWIRE_NICS_NEAR");
  // A host's only rank may start a worker for each GPU, as torchrun does, which then chooses alone.
  bool chooses_nics =
      (near == nullptr || *near == '\0') && (count > 1 || record.has_rank_per_gpu());
  std::map<int64_t, process_spec> specs;
  for (int64_t local = 0; local < count; ++local) {
    auto rank = orders.index * count + local;
    const auto& [device, pci, cpus] = bindings[local];
    auto own = given;
    own["SHARDWIRE_RANK"] = std::to_string(rank);
    own["SHARDWIRE_COORDINATES"] = coordinates_text(record.shape, rank);
    own["SHARDWIRE_DEVICE"] = device >= 0 ? std::to_string(device) : "";
    if (chooses_nics && device >= 0 && gpus[device].is_in_topology())
      own["SHARDWIRE_NICS_NEAR"] = pci;
    if (job.torch_port != 0)
      own.insert({{"RANK", std::to_string(rank)},
                  {"WORLD_SIZE", std::to_string(record.shape.ranks())},
                  {"LOCAL_RANK", std::to_string(local)},
                  {"LOCAL_WORLD_SIZE", std::to_string(count)},
                  {"MASTER_ADDR", record.keepers.front().endpoints.front().host},
                  {"MASTER_PORT", std::to_string(job.torch_port)}});
    specs[rank] = {.arguments = job.program, .environment = std::move(own), .cpus = cpus};
  }
  return specs;
}

} // namespace shardwire
