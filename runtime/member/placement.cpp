#include "shardwire/runtime/member/placement.hpp"

#include <array>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/layout/mesh_shape.hpp"

namespace shardwire {
namespace {

struct convention {
  const char* launcher;
  const char* sign; ///< Set by this launcher alone.
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

/// The innermost first: torchrun and mpirun both run under srun.
constexpr std::array conventions{
    convention{"torchrun", "RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    convention{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
               "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    convention{"mpirun", "MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
               "MPI_LOCALNRANKS"},
    convention{"srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
               "SLURM_LOCALID", ""},
    convention{"Kubernetes", "JOB_COMPLETION_INDEX", "JOB_COMPLETION_INDEX", "", "", ""},
};

expected<int64_t> read_count(const variable_reader& read, const std::string& name,
                             std::optional<int64_t> absent = {}) {
  auto text = read(name);
  auto number = text.empty() ? absent : parse_integer(trim(text));
  if (!number || (!text.empty() && (*number < 0 || *number > INT32_MAX)))
    return fail(errc::invalid_argument, "{} is '{}'; set it to a whole number", name, text);
  return *number;
}

/// Open MPI's own is such as "123.0;tcp://172.17.0.1,10.1.0.1:4242". It lists every interface, and
/// the first may be a bridge for containers.
std::vector<std::string> mpirun_hosts(std::string_view uri) {
  constexpr std::string_view scheme = "tcp://";
  auto start = uri.find(scheme);
  if (start == std::string_view::npos)
    return {};
  uri.remove_prefix(start + scheme.size());
  auto hosts = split(uri.substr(0, uri.find(':')), ',');
  return {hosts.begin(), hosts.end()};
}

expected<std::vector<endpoint>> find_rendezvous(const variable_reader& read,
                                                const rank_placement& found) {
  auto host = read("SHARDWIRE_RENDEZVOUS");
  for (const auto& guess :
       {std::string{found.is_one_host ? "127.0.0.1" : ""}, read("MASTER_ADDR"),
        first_slurm_node(
            read(found.launcher == "srun" ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST"))})
    if (host.empty())
      host = guess;
  auto hosts = host.empty() ? mpirun_hosts(read("OMPI_MCA_orte_hnp_uri")) : std::vector{host};
  if (hosts.empty())
    return fail(
        errc::invalid_argument,
        "{} does not say where rank 0 is; set SHARDWIRE_RENDEZVOUS to its HOST or HOST:PORT",
        found.launcher);
  uint32_t hash = 0;
  for (unsigned char letter : found.job)
    hash = hash * 131 + letter;
  std::vector<endpoint> endpoints;
  for (const auto& one : hosts) {
    SHARDWIRE_TRY(where, endpoint::parse(one));
    if (where.port == 0) // Below the ports that the kernel hands out, and below torch's own.
      where.port = static_cast<uint16_t>(19000 + hash % 9973);
    endpoints.push_back(where);
  }
  return endpoints;
}

bool is_in_use(const convention& one, const variable_reader& read) {
  // The step of `srun --pty` is a user's shell, and no job of ranks.
  bool is_shell = !read("SLURM_PTY_PORT").empty() && read("SLURM_STEP_NUM_TASKS") == "1";
  return !read(one.sign).empty() && (*one.size == '\0' || !read(one.size).empty()) &&
         !(is_shell && one.launcher == std::string_view{"srun"});
}

/// 0 if it is not set to a count.
int64_t count_or_zero(const variable_reader& read, const std::string& name) {
  return read_count(read, name, 0).value_or(0);
}

expected<rank_placement> under_keeper(const variable_reader& read) {
  SHARDWIRE_TRY(keeper, peer_id::parse(read("SHARDWIRE_KEEPER")));
  SHARDWIRE_TRY(rank, read_count(read, "SHARDWIRE_RANK"));
  SHARDWIRE_TRY(generation, read_count(read, "SHARDWIRE_GENERATION"));
  SHARDWIRE_TRY(device, read_count(read, "SHARDWIRE_DEVICE", -1));
  return rank_placement{"shardwire", rank, keeper, generation, static_cast<int>(device)};
}

expected<rank_placement> under(const convention& used, const variable_reader& read) {
  SHARDWIRE_TRY(rank, read_count(read, used.rank));
  auto mesh = read("SHARDWIRE_MESH");
  if (*used.size == '\0' && mesh.empty())
    return fail(
        errc::invalid_argument,
        "{} does not say how many ranks there are; set SHARDWIRE_MESH to a shape such as hosts=4",
        used.launcher);
  SHARDWIRE_TRY(size, *used.size != '\0' ? read_count(read, used.size)
                                         : mesh_shape::parse(mesh).map(&mesh_shape::ranks));
  if (rank >= size)
    return fail(errc::invalid_argument, "{} is {} in a job of {} ranks; check the job's size",
                used.rank, rank, size);
  SHARDWIRE_TRY(local_rank, read_count(read, used.local_rank, 0));
  SHARDWIRE_TRY(local_size, read_count(read, used.local_size, 1));
  rank_placement found{
      .launcher = used.launcher, .rank = rank, .size = size, .local_rank = local_rank};
  found.is_one_host =
      local_size == size || (found.launcher == "srun" && read("SLURM_STEP_NUM_NODES") == "1");
  found.job = found.launcher == "torchrun" ? read("TORCHELASTIC_RUN_ID") + ":" + read("MASTER_PORT")
              : found.launcher == "srun"   ? read("SLURM_JOB_ID") + "." + read("SLURM_STEP_ID")
                                           : read("PMIX_NAMESPACE") + read("SLURM_JOB_ID");
  SHARDWIRE_TRY(where, find_rendezvous(read, found));
  found.rendezvous = where;
  return found;
}

} // namespace

std::string read_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

expected<rank_placement> find_placement(const variable_reader& read) {
  if (!read("SHARDWIRE_KEEPER").empty())
    return under_keeper(read);
  for (const auto& one : conventions)
    if (is_in_use(one, read))
      return under(one, read);
  return rank_placement{};
}

std::optional<local_place> find_local_place(const variable_reader& read) {
  for (const auto& one : conventions) {
    if (!is_in_use(one, read))
      continue;
    auto local_size = count_or_zero(read, one.local_size);
    auto nodes = count_or_zero(read, "SLURM_STEP_NUM_NODES");
    bool shares_host = one.launcher == std::string_view{"srun"}
                           ? count_or_zero(read, one.size) > nodes
                       // Scripts that stand in for torchrun often set LOCAL_RANK alone.
                       : local_size == 0 ? !read(one.local_rank).empty()
                                         : local_size > 1;
    return local_place{count_or_zero(read, one.local_rank), shares_host};
  }
  return std::nullopt;
}

bool has_several_hosts(const variable_reader& read) {
  auto spans_hosts = [&](const convention& one) {
    auto local_size = count_or_zero(read, one.local_size);
    return is_in_use(one, read) && local_size > 0 && local_size < count_or_zero(read, one.size);
  };
  // With no word on how many ranks this host has, only the master's address tells.
  auto master = endpoint::parse(read("MASTER_ADDR"));
  bool has_far_master = read("LOCAL_WORLD_SIZE").empty() && count_or_zero(read, "WORLD_SIZE") > 1 &&
                        master && !master->is_loopback();
  return std::ranges::any_of(conventions, spans_hosts) || has_far_master ||
         count_or_zero(read, "SLURM_JOB_NUM_NODES") > 1 || !read("JOB_COMPLETION_INDEX").empty();
}

std::vector<std::string> known_job_hosts(const variable_reader& read) {
  std::vector<std::string> hosts;
  for (const auto& text :
       {read("SHARDWIRE_RENDEZVOUS"), read("MASTER_ADDR"),
        first_slurm_node(read("SLURM_STEP_NODELIST")), first_slurm_node(read("SLURM_JOB_NODELIST")),
        read("SLURM_LAUNCH_NODE_IPADDR")})
    if (auto where = endpoint::parse(text); where && std::ranges::count(hosts, where->host) == 0)
      hosts.push_back(where->host);
  return hosts.empty() ? mpirun_hosts(read("OMPI_MCA_orte_hnp_uri")) : hosts;
}

std::string first_slurm_node(std::string_view list) {
  std::string name;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      name += list[i];
      continue;
    }
    name += list.substr(i + 1, list.find_first_of(",-]", i) - i - 1);
    i = std::min(list.find(']', i), list.size());
  }
  return name;
}

} // namespace shardwire
