#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/launch/output_follower.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"
#include "shardwire/runtime/mesh/mesh_names.hpp"

namespace shardwire {
namespace {

/// Fails if no part of the mesh answers.
future<void> await_any(const proc_mesh& procs) {
  const auto& mesh = *mesh_access::directory(procs);
  promise<void> result;
  std::vector<future<json>> pending;
  for (const auto& peer : mesh.record.peers())
    pending.emplace_back(mesh.calls->ask(peer, process_service, "ping"))
        .on_done([result](const auto& said) {
          if (said)
            result.set({});
        });
  gather(pending).on_done([result, record = mesh.record](const expected<call_results>& all) {
    if (auto ended = all.and_then([&](const auto& pings) { return check_ended(record, pings); });
        !ended)
      return result.set(ended);
    result.set(fail(errc::not_found,
                    "mesh '{0}' has ended; launch it again, or forget it with `shardwire stop {0}`",
                    record.name));
  });
  return result.get_future();
}

} // namespace

future<proc_mesh> attach(const runtime_ref& runtime, const std::string& name,
                         output_handler on_output) {
  auto host = runtime.meshes();
  auto record = host.and_then([&](const auto&) { return mesh_files::load(name); });
  if (!record)
    return failed_future<proc_mesh>(record.error());
  auto procs = mesh_access::whole((*host)->directory_of(*record));
  if (on_output && !record->keepers.empty()) {
    auto follower = std::make_shared<output_follower>((*host)->calls, std::move(on_output), true);
    follower->follow(record->keepers, -1);
    static_cast<void>((*host)->keep(follower)); // If the runtime is ending, so does what follows.
  }
  return chain(await_any(procs), [procs](const expected<void>& reached) {
    if (!reached)
      return failed_future<proc_mesh>(reached.error());
    mesh_access::directory(procs)->watch_processes();
    return chain(procs.refresh(), [procs](const auto& done) {
      return future<proc_mesh>::of(done.map([&] { return procs; }));
    });
  });
}

std::vector<std::string> mesh_names() {
  return mesh_files::names();
}

} // namespace shardwire
