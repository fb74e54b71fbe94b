#include "shardwire/runtime/launch/slurm_request.hpp"

#include <fcntl.h>
#include <poll.h>

#include <fmt/format.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/system/line_reader.hpp"
#include "shardwire/runtime/member/placement.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {
namespace {

/// For the rank itself, its transfers and its data loaders.
constexpr int64_t cpus_for_each_gpu_rank = 4;

struct slurm_node {
  int64_t cpus = 0;
  int64_t gpus = 0;
};

/// The value of the last such option, written as "--name=V", "--name V", "-nV" or "-n V".
std::optional<std::string> srun_option(const std::vector<std::string>& words,
                                       const std::string& name, const std::string& letter = "") {
  std::optional<std::string> found;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto& word = words[i];
    if (word == name || (!letter.empty() && word == letter))
      found = i + 1 < words.size() ? words[i + 1] : "";
    else if (word.starts_with(name + "="))
      found = word.substr(name.size() + 1);
    else if (!letter.empty() && word.starts_with(letter))
      found = word.substr(letter.size());
  }
  return found;
}

bool has_any_variable(std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [](const char* name) { return !read_variable(name).empty(); });
}

/// "--gres=none" counts too, as the way to ask for no GPU.
bool names_gpus(const std::vector<std::string>& words) {
  auto lists_them = [](const std::string& resources) {
    return resources.find("gpu") != std::string::npos || resources == "none";
  };
  return std::ranges::any_of(words,
                             [](const auto& word) {
                               return word.starts_with("--gpus") || word.starts_with("-G");
                             }) ||
         lists_them(srun_option(words, "--gres").value_or(read_variable("SLURM_GRES"))) ||
         lists_them(srun_option(words, "--tres-per-task").value_or("")) ||
         has_any_variable({"SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET"});
}

bool names_cpus(const std::vector<std::string>& words) {
  return srun_option(words, "--cpus-per-task", "-c") || srun_option(words, "--cpus-per-gpu") ||
         srun_option(words, "--tres-per-task").value_or("").find("cpu") != std::string::npos ||
         has_any_variable({"SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU"});
}

/// Of a list such as "gpu:a100:4(S:0,1),gpu:t4:2,nic:1".
int64_t gpus_in_gres(std::string_view list) {
  int64_t count = 0;
  for (auto entry : split(list, ','))
    if (entry = entry.substr(0, entry.find('(')); entry.starts_with("gpu:"))
      count += parse_integer(split(entry, ':').back()).value_or(0);
  return count;
}

/// No lines if the command cannot run, and those that have come if it takes too long.
std::vector<std::string> output_of(const std::vector<std::string>& command) {
  std::vector<std::string> lines;
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0)
    return lines;
  unique_fd output{ends[0]};
  auto pid = start_process({.arguments = command, .output = ends[1], .errors = ends[1]});
  ::close(ends[1]);
  if (!pid)
    return lines;
  line_reader reader;
  auto keep = [&](std::string line) { lines.push_back(std::move(line)); };
  auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{10};
  for (pollfd event{output.get(), POLLIN, 0}; std::chrono::steady_clock::now() < deadline;)
    if (::poll(&event, 1, 100) > 0 && reader.read(event.fd, keep) == line_reader::outcome::ended)
      break;
  ::kill(-*pid, SIGKILL);
  reap(*pid);
  return lines;
}

/// Each kind of node that the job could get.
std::vector<slurm_node> kinds_of_node(const std::vector<std::string>& words) {
  std::vector<std::string> command{"sinfo", "--noheader", "--exact", "--format=%P|%c|%G"};
  auto partition =
      srun_option(words, "--partition", "-p").value_or(read_variable("SLURM_PARTITION"));
  if (!partition.empty())
    command.push_back("--partition=" + partition);
  if (auto cluster = srun_option(words, "--clusters", "-M"))
    command.push_back("--clusters=" + *cluster);
  std::vector<slurm_node> nodes;
  for (const auto& line : output_of(command)) {
    auto fields = split(line, '|');
    auto cpus = fields.size() == 3 ? parse_integer(fields[1]).value_or(0) : 0;
    // A star marks the default partition.
    if (cpus > 0 && (!partition.empty() || fields[0].ends_with('*')))
      nodes.push_back({cpus, gpus_in_gres(fields[2])});
  }
  return nodes;
}

std::vector<std::string> resources_of_new_job(int64_t ranks, bool wants_gpus, bool is_exclusive,
                                              const std::vector<std::string>& given) {
  auto nodes = kinds_of_node(given);
  bool has_named_gpus = names_gpus(given) || has_any_variable({"SLURM_GPUS_PER_NODE"});
  int64_t gpus = wants_gpus || has_named_gpus ? ranks : 0;
  // No more is asked for than some node has, or the job would be refused.
  if (!nodes.empty())
    gpus = std::min(gpus, std::ranges::max(nodes, {}, &slurm_node::gpus).gpus);
  std::erase_if(nodes, [&](const auto& node) { return node.gpus < gpus; });
  auto cpus = gpus > 0 && !nodes.empty() ? ranks * cpus_for_each_gpu_rank : ranks;
  if (is_exclusive && !nodes.empty())
    cpus = std::ranges::min(nodes, {}, &slurm_node::cpus).cpus;
  else if (gpus == 0 && !nodes.empty())
    cpus = std::min(cpus, std::ranges::max(nodes, {}, &slurm_node::cpus).cpus);
  else // The GPUs that are left over keep their share of the cores.
    for (const auto& node : nodes)
      cpus = std::min(cpus, std::max<int64_t>(node.cpus * gpus / node.gpus, 1));
  std::vector<std::string> options;
  if (gpus > 0 && !has_named_gpus)
    options.push_back(fmt::format("--gpus-per-node={}", gpus));
  if (!names_cpus(given))
    options.push_back(fmt::format("--cpus-per-task={}", cpus));
  return options;
}

} // namespace

std::vector<std::string> slurm_resources(const mesh_record& mesh,
                                         const std::vector<std::string>& given) {
  auto is_given = [&](const char* word) { return std::ranges::count(given, word) > 0; };
  bool is_exclusive = is_given("--exclusive") || has_any_variable({"SLURM_EXCLUSIVE"});
  std::vector<std::string> options;
  if (read_variable("SLURM_JOB_ID").empty() && !srun_option(given, "--jobid"))
    options = resources_of_new_job(mesh.shape.ranks() / std::ssize(mesh.keepers),
                                   mesh.has_rank_per_gpu(), is_exclusive, given);
  // A step gets only the GPUs that its job asked for, and not the others of an exclusive node.
  else if (auto held = read_variable("SLURM_GPUS_ON_NODE");
           !held.empty() && mesh.has_rank_per_gpu() && !names_gpus(given))
    options.push_back("--gpus-per-node=" + held);
  // --exclusive implies --exact, and srun refuses that together with --whole.
  if (!is_exclusive && !is_given("--exact") && !has_any_variable({"SLURM_EXACT"}))
    options.emplace_back("--whole");
  return options;
}

} // namespace shardwire
