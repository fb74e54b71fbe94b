#include "shardwire/runtime/mesh/join.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/keeper/binding.hpp"
#include "shardwire/runtime/member/process_agent.hpp"
#include "shardwire/runtime/member/rendezvous.hpp"
#include "shardwire/runtime/member/tables_actor.hpp"
#include "shardwire/runtime/member/tensor_actor.hpp"
#include "shardwire/runtime/member/volume_actor.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire {
namespace {

/// What a rank learns before it opens: the record, and the actors of its last life.
using welcome = std::pair<mesh_record, json>;

json card_of(const rank_placement& own, const rpc_endpoint& calls) {
  return {{"rank", own.rank}, {"generation", own.generation}, {"address", calls.self()}};
}

expected<mesh_record> draft_record(const rank_placement& own, const join_options& options) {
  auto text = options.mesh.empty() ? read_variable("SHARDWIRE_MESH") : options.mesh;
  SHARDWIRE_TRY(shape, mesh_shape::parse(text.empty() ? fmt::format("ranks={}", own.size) : text));
  if (shape.ranks() != own.size)
    return fail(errc::invalid_argument, "mesh {} has {} ranks, and {} started {}; make them equal",
                text, shape.ranks(), own.launcher, own.size);
  auto name = options.name.empty() ? read_variable("SHARDWIRE_MESH_NAME") : options.name;
  if (!name.empty())
    SHARDWIRE_CHECK(check_name(name, "a mesh"));
  return mesh_record{.name = name, .shape = shape};
}

expected<future<welcome>> introduce(mesh_host& host, const rank_placement& own,
                                    const join_options& options) {
  if (own.keeper)
    return host.calls->ask(*own.keeper, keeper_service, "hello", card_of(own, *host.calls))
        .then([](const json& said) {
          return value_as<mesh_record>(member(said, "record")).map([&](const auto& record) {
            return welcome{record, member(said, "actors")};
          });
        });
  const auto& endpoints = host.calls->self().endpoints;
  if (!own.is_one_host && !own.rendezvous.front().is_loopback() &&
      std::all_of(endpoints.begin(), endpoints.end(), std::mem_fn(&endpoint::is_loopback)))
    return fail(
        errc::invalid_argument,
        "this job spans hosts, and this rank listens on loopback alone; make the runtime with "
        "mesh_settings(), or set SHARDWIRE_LISTEN=0.0.0.0");
  SHARDWIRE_TRY(draft, draft_record(own, options));
  return meet(host, own, draft, options.timeout).then([](const mesh_record& record) {
    return expected<welcome>{welcome{record, json{}}};
  });
}

int device_of(const rank_placement& own) {
  if (own.keeper)
    return own.device;
  auto count = std::ssize(find_gpus("/", std::getenv("CUDA_VISIBLE_DEVICES")));
  return count > 0 ? static_cast<int>(own.local_rank % count) : -1;
}

/// On the loop.
future<membership> open_rank(const runtime_ref& runtime, mesh_host& host, const actor_types& types,
                             const rank_placement& own, const welcome& told) {
  auto procs = mesh_access::whole(host.directory_of(told.first));
  mesh_access::directory(procs)->learn(own.rank, own.generation, host.calls->self());
  auto agent = std::make_shared<process_agent>(
      runtime, host, types, procs, rank_identity{own.rank, own.generation, device_of(own)});
  if (auto kept = host.keep(agent); !kept)
    return failed_future<membership>(kept.error());
  // First, so that a constructor that runs again finds this rank in the mesh.
  auto joined =
      own.keeper ? host.calls->ask(*own.keeper, keeper_service, "join", card_of(own, *host.calls))
                 : future<json>::of(json{});
  agent->open(told.second);
  return joined.then([made = membership{procs, own.rank, agent->ended()}](const json&) {
    return expected<membership>{made};
  });
}

expected<future<membership>> begin_joining(const runtime_ref& runtime, actor_types types,
                                           const join_options& options) {
  SHARDWIRE_TRY(host, runtime.meshes());
  SHARDWIRE_TRY(own, find_placement());
  if (own.launcher.empty())
    return fail(errc::invalid_argument,
                "no launcher started this process; run it with `shardwire launch`, srun, torchrun "
                "or mpirun");
  if (!host->claim_membership())
    return fail(errc::invalid_argument,
                "this runtime has joined its mesh already; call join_mesh once");
  add_tensor_actor(types);
  add_tables_actor(types);
  add_volume_actor(types);
  // Its output goes to a pipe, where the last lines before a crash would stay in a buffer.
  if (own.keeper)
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
  // Another rank may have the record, and call, a moment before this one has.
  host->calls->loop().post([calls = host->calls] { calls->hold_calls(true); });
  auto introduced = introduce(*host, own, options);
  promise<membership> result;
  (introduced ? *introduced : failed_future<welcome>(introduced.error()))
      .on_done([=, types = std::move(types)](const expected<welcome>& told) {
        if (!told)
          host->release_membership(); // So that the caller can try again.
        host->calls->loop().post([=] {
          auto joined = told ? open_rank(runtime, *host, types, own, *told)
                             : failed_future<membership>(told.error());
          host->calls->hold_calls(false);
          joined.on_done([result](const auto& outcome) { result.set(outcome); });
        });
      });
  return result.get_future();
}

} // namespace

bool was_spawned() {
  auto own = find_placement();
  return !own || !own->launcher.empty();
}

future<membership> join_mesh(const runtime_ref& runtime, actor_types types,
                             const join_options& options) {
  auto begun = begin_joining(runtime, std::move(types), options);
  return begun ? *begun : failed_future<membership>(begun.error());
}

} // namespace shardwire
