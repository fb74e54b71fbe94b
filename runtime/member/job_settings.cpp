#include "shardwire/runtime/member/job_settings.hpp"

#include "shardwire/net/sockets/sockets.hpp"
#include "shardwire/runtime/keeper/binding.hpp"
#include "shardwire/runtime/member/listen_choice.hpp"
#include "shardwire/runtime/member/placement.hpp"
#include "shardwire/runtime/mesh/join.hpp"

namespace shardwire {
namespace {

expected<settings> settings_for(bool has_other_hosts) {
  SHARDWIRE_TRY(options, settings::from_environment());
  if (has_other_hosts && options.listen == settings{}.listen && !is_listen_chosen())
    // Either setting may name the address of any interface.
    options.listen = options.advertise.empty() && options.interfaces.empty()
                         ? with_fastest_interface(listen_toward(known_job_hosts()))
                         : any_address();
  return options;
}

} // namespace

expected<settings> job_settings() {
  return settings_for(has_several_hosts());
}

expected<settings> mesh_settings() {
  SHARDWIRE_TRY(own, find_placement());
  return settings_for(has_several_hosts() ||
                      (!own.launcher.empty() && !own.keeper && !own.is_one_host));
}

bool is_listen_chosen() {
  auto file = read_variable("SHARDWIRE_CONFIG");
  return !read_variable("SHARDWIRE_LISTEN").empty() ||
         (!file.empty() &&
          read_json_file(file, "settings file").value_or(json{}).contains("listen"));
}

std::string own_gpu_address() {
  auto place = find_local_place();
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  // Counting GPUs opens them, which can take seconds. So it needs a sign that one was assigned.
  if (!place && visible == nullptr && read_variable("NVIDIA_VISIBLE_DEVICES").empty())
    return {};
  auto gpus = find_gpus("/", visible);
  bool shares_host = place && place->shares_host;
  // A host's only rank may use all of its GPUs, or start a worker for each.
  if (gpus.empty() || (gpus.size() > 1 && !shares_host))
    return {};
  const auto& own = gpus[shares_host ? place->rank % gpus.size() : 0];
  return own.is_in_topology() ? own.pci : "";
}

} // namespace shardwire
