#include "shardwire/runtime/launch/launch_plan.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/runtime/member/placement.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {
namespace {

namespace fs = std::filesystem;

/// So that a slip of the finger does not exhaust a host.
constexpr int64_t most_ranks_on_a_host = 1024;
constexpr int64_t most_hosts = 65536;

std::string shell_quoted(const std::string& word) {
  std::string quoted = "'";
  for (char letter : word)
    quoted += letter == '\'' ? std::string{"'\\''"} : std::string{letter};
  return quoted + "'";
}

expected<int64_t> count_hosts(const mesh_shape& shape, const launch_options& options) {
  if (options.hosts.empty() == (options.on == launcher::ssh))
    return fail(errc::invalid_argument,
                "ssh needs hosts, and no other launcher takes them; use --on ssh with --hosts A,B");
  if (options.nodes < 0 || (options.nodes > 0 && options.on != launcher::slurm))
    return fail(errc::invalid_argument,
                "a number of nodes is only for Slurm, and must be above 0; use --on slurm with "
                "--nodes N, or leave it out");
  if (options.on == launcher::local && !options.launcher_arguments.empty())
    return fail(errc::invalid_argument,
                "launcher arguments are for ssh and srun; use --on ssh or --on slurm");
  if (options.on == launcher::local)
    return 1;
  bool is_named = shape.names.front() == "hosts" || shape.names.front() == "nodes";
  auto given = options.on == launcher::ssh ? std::ssize(options.hosts) : options.nodes;
  auto count = given > 0 ? given : is_named ? shape.sizes.front() : 1;
  if (is_named ? count != shape.sizes.front() : shape.ranks() % count != 0)
    return fail(errc::invalid_argument,
                "mesh {} does not fit {} hosts; the number of hosts must divide the number of "
                "ranks, and equal the size of a first dimension named hosts or nodes",
                to_string(shape), count);
  return count;
}

expected<void> check_options(const launch_options& options) {
  if (options.detach && options.name.empty())
    return fail(errc::invalid_argument,
                "a detached mesh needs a name, so that it can be found and stopped; give it one "
                "with --name");
  if (options.bind != "auto" && options.bind != "cores" && options.bind != "none")
    return fail(errc::invalid_argument, "bind is '{}'; use auto, cores or none", options.bind);
  if (options.restarts < 0 || options.backoff < duration{} || options.start_timeout <= duration{})
    return fail(errc::invalid_argument,
                "restarts and back-off cannot be negative, and the start timeout must be above 0; "
                "raise them");
  if (options.grace && (*options.grace < duration{} || *options.grace > std::chrono::hours{24}))
    return fail(errc::invalid_argument,
                "the grace period is out of range; give 0 to 86,400 seconds");
  if (options.program.empty() && !read_variable("SHARDWIRE_KEEPER").empty())
    return fail(errc::invalid_argument,
                "this process is a rank, and launching its own program again would recurse without "
                "end; test was_spawned() first, or name a program to launch");
  for (const auto& [name, value] : options.environment)
    if (name.empty() || name.find('=') != std::string::npos || name == "SHARDWIRE_TOKEN")
      return fail(errc::invalid_argument,
                  "'{}' cannot be set for ranks; write variables as NAME=VALUE, and leave out "
                  "SHARDWIRE_TOKEN, since the ranks get the launcher's token",
                  name);
  return {};
}

/// Each process needs a port of its own.
std::string without_ports(const std::string& addresses) {
  std::string hosts;
  for (auto text : split(addresses, ','))
    if (auto where = endpoint::parse(text))
      hosts += (hosts.empty() ? "" : ",") + where->host;
  return hosts;
}

expected<keeper_orders> orders_for(const launch_options& options, const settings& own) {
  SHARDWIRE_TRY(token, own.token.empty() ? user_token() : own.token);
  keeper_orders orders{own.describe(), token, 0, options.detach && options.on != launcher::slurm};
  auto& chosen = orders.settings;
  chosen.erase("nics_near");
  if (options.on != launcher::local) {
    // What was left at its default here is for each host's own environment to decide.
    std::erase_if(chosen, [defaults = settings{}.describe()](const auto& entry) {
      return defaults.at(entry.first) == entry.second;
    });
    chosen["listen"] = chosen["advertise"] = "";
  }
  for (const std::string key : {"listen", "advertise"}) {
    auto given = options.environment.find("SHARDWIRE_" + to_upper(key));
    chosen[key] = without_ports(given != options.environment.end() ? given->second : chosen[key]);
  }
  return orders;
}

std::vector<std::string> joined(std::vector<std::string> first,
                                const std::vector<std::string>& middle,
                                const std::vector<std::string>& last) {
  first.insert(first.end(), middle.begin(), middle.end());
  first.insert(first.end(), last.begin(), last.end());
  return first;
}

} // namespace

duration sigterm_grace(const launch_options& options) {
  // These send SIGKILL themselves, by default after 30 s, and a job may use that time to save.
  bool has_scheduler = options.on == launcher::slurm || !read_variable("SLURM_JOB_ID").empty() ||
                       !read_variable("KUBERNETES_SERVICE_HOST").empty();
  return options.grace.value_or(has_scheduler ? proc_mesh::default_grace : hurried_grace);
}

std::string find_keeper_program(const launch_options& options) {
  auto named =
      options.keeper_program.empty() ? read_variable("SHARDWIRE_PROGRAM") : options.keeper_program;
  auto beside = fs::path{own_program()}.replace_filename("shardwire");
  std::error_code ignored;
  return !named.empty()                         ? named
         : fs::is_regular_file(beside, ignored) ? beside.string()
                                                : "shardwire";
}

expected<launch_plan> plan_launch(std::string_view mesh, const launch_options& options,
                                  const settings& own) {
  SHARDWIRE_TRY(shape, mesh_shape::parse(mesh));
  if (shape.names.empty())
    return fail(errc::invalid_argument, "the mesh has no dimensions; write one such as gpus=8");
  SHARDWIRE_CHECK(check_options(options));
  SHARDWIRE_TRY(hosts, count_hosts(shape, options));
  if (shape.ranks() / hosts > most_ranks_on_a_host || hosts > most_hosts)
    return fail(errc::invalid_argument,
                "mesh {} is too large; use at most {} hosts, and {} ranks on each", mesh,
                most_hosts, most_ranks_on_a_host);
  SHARDWIRE_TRY(orders, orders_for(options, own));
  std::error_code ignored;
  launch_plan plan{
      {},
      {{fmt::format("{:016x}", random_id()), options.name, shape, std::vector<peer_id>(hosts)},
       options.program.empty() ? std::vector{own_program()} : options.program,
       options.environment,
       fs::current_path(ignored),
       options.log_folder,
       options.bind,
       options.restarts,
       std::chrono::duration_cast<std::chrono::milliseconds>(options.backoff).count()}};
  plan.job.record.hosts.resize(hosts);
  plan.job.grace_ms = std::chrono::ceil<std::chrono::milliseconds>(sigterm_grace(options)).count();
  plan.job.is_on_slurm = options.on == launcher::slurm;
  auto keeper = find_keeper_program(options);
  if (options.on == launcher::local)
    plan.launchers.push_back({"the keeper", {keeper, "keeper"}, orders});
  for (const auto& host : options.hosts) {
    // Ranks' hosts are too many to answer prompts for.
    plan.launchers.push_back(
        {"ssh to " + host,
         joined({"ssh", "-T"}, options.launcher_arguments,
                {"-oBatchMode=yes", "--", host, shell_quoted(keeper) + " keeper"}),
         orders});
    ++orders.index;
  }
  orders.index = -1;
  if (options.on == launcher::slurm)
    plan.launchers.push_back(
        {"srun",
         joined({"srun", "--job-name=" + (options.name.empty() ? "shardwire" : options.name),
                 "--cpu-bind=none", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"},
                options.launcher_arguments,
                {fmt::format("--nodes={}", hosts), fmt::format("--ntasks={}", hosts),
                 "--ntasks-per-node=1", "--input=all", keeper, "keeper"}),
         orders});
  return plan;
}

} // namespace shardwire
