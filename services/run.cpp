#include "shardwire/services/run.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>

#include <fmt/format.h>

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/tensor/layout/mesh_shape.hpp"

namespace shardwire {
namespace {

/// A launcher that started this process or one of its ancestors.
struct launch_facts {
  run_id run;
  int64_t processes = 0; ///< How many it started, or 0 if that is not known.
};

std::string launcher_text(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::string{trim(value)} : "";
}

int64_t launcher_count(const char* variable) {
  return std::clamp<int64_t>(parse_integer(launcher_text(variable)).value_or(0), 0, INT32_MAX);
}

/// For each other launcher, a variable whose value is new at each of its launches.
constexpr std::array launch_markers{"TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE",
                                    "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID"};

std::string marker_hash(const char* variable) {
  return fmt::format("{:016x}", short_fingerprint(variable + launcher_text(variable)));
}

/// Variables are inherited, so they do not show which launcher is the inner one. A keeper therefore
/// tells its ranks which values it had itself. Any other value was set inside the mesh.
bool is_set_inside_any_mesh(const char* marker) {
  return !launcher_text(marker).empty() &&
         launcher_text("SHARDWIRE_OUTER_LAUNCHERS").find(marker_hash(marker)) == std::string::npos;
}

std::optional<launch_facts> own_mesh_launch() {
  auto id = launcher_text("SHARDWIRE_MESH_ID");
  if (id.empty())
    return std::nullopt;
  auto ranks = mesh_shape::parse(launcher_text("SHARDWIRE_MESH")).map(&mesh_shape::ranks);
  return launch_facts{{"mesh " + id, launcher_count("SHARDWIRE_GENERATION")}, ranks.value_or(0)};
}

std::optional<launch_facts> open_mpi_launch() {
  if (launcher_text("OMPI_COMM_WORLD_RANK").empty() || !is_set_inside_any_mesh("PMIX_NAMESPACE"))
    return std::nullopt;
  return launch_facts{{"mpirun " + launcher_text("PMIX_NAMESPACE")},
                      launcher_count("OMPI_COMM_WORLD_SIZE")};
}

std::optional<launch_facts> slurm_launch() {
  if (!is_set_inside_any_mesh("SLURM_JOB_ID") && !is_set_inside_any_mesh("SLURM_STEP_ID"))
    return std::nullopt;
  auto job = launcher_text("SLURM_JOB_ID");
  auto step = launcher_text("SLURM_STEP_ID");
  auto tasks = launcher_count("SLURM_STEP_NUM_TASKS");
  auto restarts = launcher_count("SLURM_RESTART_COUNT");
  if (!step.empty() && tasks != 1)
    return launch_facts{{fmt::format("slurm {}.{}", job, step), restarts}, tasks};
  // Scripts start the ranks of one job as steps of one task each, or as the tasks of an array.
  auto array = launcher_text("SLURM_ARRAY_JOB_ID");
  return launch_facts{{"slurm " + (array.empty() ? job : array), restarts}};
}

std::optional<launch_facts> kubernetes_launch() {
  auto uid = launcher_text("SHARDWIRE_JOB_UID");
  if (uid.empty())
    return std::nullopt;
  return launch_facts{{"kubernetes " + uid, launcher_count("SHARDWIRE_GENERATION")}};
}

/// The innermost launcher, torchrun aside.
launch_facts launch_around_torchrun() {
  // Ray's workers inherit the variables of whatever started their node, which differ between the
  // nodes of one job, and are the same for all jobs on a node.
  bool is_ray_worker = !launcher_text("RAY_RAYLET_PID").empty();
  std::optional<launch_facts> none;
  for (const auto& found :
       {is_ray_worker ? none : open_mpi_launch(), is_ray_worker ? none : slurm_launch(),
        own_mesh_launch(), is_ray_worker ? none : kubernetes_launch()})
    if (found)
      return *found;
  return {{"", launcher_count("SHARDWIRE_GENERATION")}};
}

/// The random name of the folder that a torchrun agent made for its logs, or nothing.
std::string torchrun_log_folder() {
  auto file = launcher_text("TORCHELASTIC_ERROR_FILE");
  auto end = file.rfind("/attempt_");
  if (end == std::string::npos)
    return "";
  auto folder = file.substr(0, end);
  return folder.substr(folder.rfind('/') + 1);
}

/// torchrun's own id is "none" unless the user gives one, and users give the same one again. So
/// the name also takes whatever else is surely equal on all nodes. MASTER_ADDR is not: with a
/// static rendezvous, each node is told it apart, and the first often as "localhost".
run_id torchrun_run(const launch_facts& outer) {
  constexpr int64_t lowest_ephemeral_port = 32768;
  auto id = launcher_text("TORCHELASTIC_RUN_ID");
  auto nodes = launcher_count("GROUP_WORLD_SIZE");
  auto restarts = launcher_count("TORCHELASTIC_RESTART_COUNT") + outer.run.restarts;
  if (auto folder = torchrun_log_folder(); nodes == 1 && !folder.empty())
    return {"torchrun " + folder, restarts};
  bool has_started_every_node = nodes > 0 && outer.processes == nodes;
  if (has_started_every_node || outer.run.name.starts_with("kubernetes"))
    return {fmt::format("torchrun {} in {}", id, outer.run.name), restarts};
  auto port = launcher_count("MASTER_PORT");
  if (id == "none" && port < lowest_ephemeral_port)
    return {"", restarts};
  return {fmt::format("torchrun {}:{}", id, port), restarts};
}

} // namespace

run_id current_run(const std::string& name) {
  if (!name.empty())
    return {name};
  auto outer = launch_around_torchrun();
  bool is_torchrun = is_set_inside_any_mesh("TORCHELASTIC_RUN_ID") ||
                     is_set_inside_any_mesh("TORCHELASTIC_ERROR_FILE");
  auto run = is_torchrun ? torchrun_run(outer) : outer.run;
  if (auto chosen = launcher_text("SHARDWIRE_RUN"); !chosen.empty())
    run.name = chosen;
  return run;
}

std::string to_string(const run_id& run) {
  auto text = run.name.empty() ? "a run with no name" : fmt::format("run '{}'", run.name);
  return run.restarts == 0 ? text : fmt::format("{} (restart {})", text, run.restarts);
}

std::map<std::string, std::string> detail::run_variables_of_mesh(const std::string& mesh_id) {
  std::string outer;
  for (const char* marker : launch_markers)
    if (!launcher_text(marker).empty())
      outer += (outer.empty() ? "" : ",") + marker_hash(marker);
  return {{"SHARDWIRE_MESH_ID", mesh_id}, {"SHARDWIRE_OUTER_LAUNCHERS", outer}};
}

} // namespace shardwire
