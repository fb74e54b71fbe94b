// `shardwire doctor`: what works here, found by trying, and what to change.

#include <arpa/inet.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <set>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/commands.hpp"
#include "shardwire/cli/doctor/doctor_gpus.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "shardwire/transport/verbs/rail_choice.hpp"

namespace shardwire {
namespace {

settings for_trials(settings options) {
  options.listen = settings{}.listen;
  options.advertise.clear();
  options.interfaces.clear();
  options.token = make_token();
  options.log_level = "off";
  return options;
}

/// Moves one word between two engines that may use only this back end.
expected<void> try_transfer(settings options, const std::string& transport) {
  options.transport = transport;
  SHARDWIRE_TRY(owner, engine::start(options));
  SHARDWIRE_TRY(reader, engine::start(options));
  SHARDWIRE_TRY(source, allocate_shareable(dtype::u64, {}));
  SHARDWIRE_TRY(target, view::allocate(dtype::u64, {}));
  *source.data<uint64_t>() = random_id();
  SHARDWIRE_TRY(exposed, owner->expose(source));
  SHARDWIRE_CHECK(reader->read(exposed.handle(), target).get(options.connect_timeout));
  if (*target.data<uint64_t>() != *source.data<uint64_t>())
    return fail(errc::io, "a test transfer gave other bytes; report this as a bug");
  return {};
}

json describe_backends(const settings& options) {
  auto list = json::array();
  for (const std::string name : {"shm", "libfabric", "verbs", "tcp"}) {
    if (name == libfabric_name && options.transport != name && !has_libfabric_only_device())
      continue;
    auto tried = try_transfer(options, name);
    // The part after the last semicolon is advice for those who forced this back end.
    auto reason = tried ? "a test transfer succeeded" : tried.error().cause;
    if (!tried && tried.error().code == errc::unavailable)
      reason = trim(std::string{reason.substr(0, reason.rfind(';')), reason.find(':') + 1});
    list.push_back({{"name", name}, {"available", tried.has_value()}, {"reason", reason}});
  }
  return list;
}

/// Empty unless this host has an RDMA device on which no test transfer has succeeded.
std::string why_no_rdma(const json& backends) {
  std::string causes;
  for (const auto& one : backends)
    if (is_rdma(one.value("name", ""))) {
      if (one["available"] == true)
        return {};
      causes += fmt::format("{}{}: {}", causes.empty() ? "" : "; ", one.value("name", ""),
                            one.value("reason", ""));
    }
  return has_rdma_device() ? causes : "";
}

json describe_nic(const rail& port, bool chosen) {
  json nic{{"name", port.name},
           {"link_layer", port.is_ethernet() ? "RoCE" : "InfiniBand"},
           {"usable", port.usable.has_value()},
           {"chosen", chosen}};
  if (!port.usable) {
    nic["problem"] = port.usable.error().cause;
    return nic;
  }
  std::array<char, INET6_ADDRSTRLEN> gid{};
  nic["gid"] = ::inet_ntop(AF_INET6, port.gid.gid.raw, gid.data(), gid.size());
  nic["gid_index"] = port.gid.gid_index;
  nic["mtu"] = 128 << port.link.active_mtu;
  nic["max_message_bytes"] = port.link.max_msg_sz;
  return nic;
}

expected<json> describe_nics(const settings& options) {
  auto list = json::array();
  auto api = verbs_api::load();
  if (!api)
    return list;
  SHARDWIRE_TRY(choice, choose_rails(**api, options));
  for (const auto& port : choice.all)
    list.push_back(
        describe_nic(*port, std::count(choice.chosen.begin(), choice.chosen.end(), port) > 0));
  return list;
}

/// Null for no limit.
json limit_of(rlim_t value) {
  return value == RLIM_INFINITY ? json{} : json(value);
}

bool may_lock_any_memory() {
  constexpr int cap_ipc_lock = 14;
  std::ifstream status{"/proc/self/status"};
  for (std::string word; status >> word;)
    if (uint64_t capabilities = 0; word == "CapEff:" && status >> std::hex >> capabilities)
      return (capabilities >> cap_ipc_lock & 1) != 0;
  return false;
}

json describe_limits(const settings& options) {
  rlimit locked{};
  rlimit files{};
  ::getrlimit(RLIMIT_MEMLOCK, &locked);
  ::getrlimit(RLIMIT_NOFILE, &files);
  int scope = 0;
  bool has_yama = static_cast<bool>(std::ifstream{"/proc/sys/kernel/yama/ptrace_scope"} >> scope);
  return {{"locked_memory_bytes", may_lock_any_memory() ? json{} : limit_of(locked.rlim_cur)},
          {"registration_budget_bytes",
           options.registration_budget > 0 ? json(options.registration_budget) : json{}},
          {"open_files", limit_of(files.rlim_max)},
          {"yama_ptrace_scope", has_yama ? json(scope) : json{}}};
}

/// Only their names, since a value may be a secret.
std::set<std::string> ignored_variables() {
  constexpr std::string_view prefix = "SHARDWIRE_";
  // These are no settings, and say how a process is launched.
  const std::set<std::string_view> for_launching{
      "CONFIG",  "COORDINATES", "DEVICE",          "GENERATION", "JOB_UID", "KEEPER",     "MESH",
      "MESH_ID", "MESH_NAME",   "OUTER_LAUNCHERS", "PROGRAM",    "RANK",    "RENDEZVOUS", "RUN"};
  auto known = settings{}.describe();
  known.try_emplace("token");
  std::set<std::string> ignored;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::string_view text = *entry;
    auto name = text.substr(0, text.find('='));
    if (name.starts_with(prefix) && !for_launching.contains(name.substr(prefix.size())) &&
        !known.contains(to_lower(name.substr(prefix.size()))))
      ignored.emplace(name);
  }
  return ignored;
}

std::vector<std::string> advise(const json& report, const settings& options) {
  std::vector<std::string> advice;
  const auto& limits = report["limits"];
  for (const auto& backend : report["backends"])
    if (backend["name"] == options.transport && backend["available"] == false)
      advice.push_back(
          fmt::format("The transport is set to {}, which does not work here. Set it to auto.",
                      options.transport));
  if (auto cause = report.value("tcp_fallback_cause", ""); !cause.empty())
    advice.push_back(
        fmt::format("This host has an RDMA device that cannot be used, so other hosts will be "
                    "reached over TCP, "
                    "which is much slower. The cause: {}.",
                    cause));
  if (!has_rdma_device())
    advice.emplace_back(
        "Other hosts will be reached over TCP. For RDMA, this host needs an InfiniBand or RoCE "
        "NIC, its driver, and the packages libibverbs1 and ibverbs-providers; or AWS EFA or "
        "Slingshot, and libfabric.");
  else if (const auto& locked = limits["locked_memory_bytes"]; !locked.is_null())
    advice.push_back(
        fmt::format("Only {} can be registered for RDMA, and the rest will move over TCP. Use "
                    "`ulimit -l unlimited`, or memlock in /etc/security/limits.conf.",
                    format_bytes(locked)));
  for (const auto& nic : report["nics"])
    if (nic.contains("problem"))
      advice.push_back(fmt::format("A NIC cannot be used, since {}.", nic.value("problem", "")));
  const auto& gpus = report["gpus"]["devices"];
  if (!report["nics"].empty() && std::any_of(gpus.begin(), gpus.end(), [](const json& one) {
        return member(member(one, "across_hosts"), "route") == "staging";
      }))
    advice.emplace_back(
        "GPU memory will be staged through the host. For GPUDirect RDMA, install NVIDIA's open "
        "kernel module or load nvidia-peermem.");
  if (limits["yama_ptrace_scope"] > 0)
    advice.emplace_back(
        "The kernel's Yama module stops processes from reading each other's ordinary memory, so "
        "such tensors take the network even within this host. Put them in shareable memory "
        "(sw.share or allocate_shareable), or set the sysctl kernel.yama.ptrace_scope=0.");
  if (const auto& files = limits["open_files"]; !files.is_null() && files < 4096)
    advice.emplace_back(
        "Each peer takes several file descriptors. Raise `ulimit -n` to 4096 or more.");
  auto as_set = options;
  as_set.transport = "tcp";
  if (auto started = engine::start(as_set); !started)
    advice.push_back(fmt::format("A runtime cannot start: {}.", started.error().cause));
  else if ((*started)->self().endpoints.front().is_loopback())
    advice.emplace_back(
        "Only this host can connect. For others, set SHARDWIRE_LISTEN to an interface's "
        "address, and the same SHARDWIRE_TOKEN everywhere.");
  return advice;
}

void print_report(const json& report, const settings& options) {
  std::cout << "Back ends\n";
  for (const auto& one : report["backends"])
    std::cout << fmt::format("  {:<9} {:<12} {}\n", one.value("name", ""),
                             one["available"] == true ? "works" : "unavailable",
                             printable(one.value("reason", "")));
  std::cout << "NICs\n" << (report["nics"].empty() ? "  none\n" : "");
  for (const auto& one : report["nics"])
    std::cout << fmt::format("  {}  {}, {}\n", one.value("name", ""), one.value("link_layer", ""),
                             one.contains("problem")
                                 ? one.value("problem", "")
                                 : fmt::format("GID {} ({}), MTU {}, {}", one.value("gid_index", 0),
                                               one.value("gid", ""), one.value("mtu", 0),
                                               one["chosen"] == true ? "in use" : "not chosen"));
  print_gpus(report["gpus"]);
  const auto& limits = report["limits"];
  auto bytes = [&](const char* key) {
    return limits[key].is_null() ? "unlimited" : format_bytes(limits[key]);
  };
  auto number = [&](const char* key, const char* none) {
    return limits[key].is_null() ? none : dump(limits[key]);
  };
  std::cout << fmt::format(
      "Limits\n  locked memory        {}\n  registration budget  {}\n"
      "  open files           {}\n  Yama ptrace scope    {}\n",
      bytes("locked_memory_bytes"), bytes("registration_budget_bytes"),
      number("open_files", "unlimited"), number("yama_ptrace_scope", "no Yama"));
  const char* heading = "Changed settings\n";
  auto defaults = settings{}.describe();
  for (const auto& [key, value] : options.describe())
    if (value != defaults[key])
      std::cout << std::exchange(heading, "") << fmt::format("  {} = {}\n", key, printable(value));
  heading = "Ignored variables\n";
  for (const auto& name : report["ignored_variables"])
    std::cout << std::exchange(heading, "") << "  " << printable(name.get<std::string>()) << '\n';
  std::cout << "What to change\n" << (report["advice"].empty() ? "  nothing\n" : "");
  for (const auto& line : report["advice"])
    std::cout << "  - " << printable(line.get<std::string>()) << '\n';
}

} // namespace

expected<void> run_doctor(const settings& options, bool as_json) {
  SHARDWIRE_TRY(nics, describe_nics(options));
  json report{{"backends", describe_backends(for_trials(options))},
              {"gpus", describe_gpus(for_trials(options))},
              {"nics", nics},
              {"limits", describe_limits(options)},
              {"settings", options.describe()},
              {"ignored_variables", ignored_variables()}};
  report["tcp_fallback_cause"] = why_no_rdma(report["backends"]);
  report["advice"] = advise(report, options);
  if (as_json)
    std::cout << dump(report) << '\n';
  else
    print_report(report, options);
  return {};
}

} // namespace shardwire
