// Meshes as values that travel.

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"

namespace shardwire {
namespace {

struct known_address {
  int64_t rank = 0;
  int64_t generation = 0;
  peer_id address;
};

struct reference {
  mesh_record record;
  mesh_view view;
  std::string actor;
  /// So that the receiver can call before it has heard from the keepers.
  std::vector<known_address> known;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(known_address, rank, generation, address)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(reference, record, view, actor, known)

} // namespace

template <class Mesh>
json basic_mesh<Mesh>::to_json() const {
  reference made{directory_->record, *view_, actor_};
  for (auto rank : made.record.keepers.empty() ? dims{} : view_->processes)
    if (auto known = directory_->state(rank); known.address)
      made.known.push_back({rank, known.generation, *known.address});
  return {{"$mesh", made}};
}

template <class Mesh>
expected<Mesh> basic_mesh<Mesh>::from_json(const runtime_ref& runtime, const json& value) {
  constexpr bool wants_actors = std::is_same_v<Mesh, actor_mesh>;
  auto read = value_as<reference>(member(value, "$mesh"));
  auto is_rank = [&](int64_t rank) { return rank >= 0 && rank < read->record.shape.ranks(); };
  if (!read || (wants_actors && read->actor.empty()) ||
      std::ssize(read->view.processes) != read->view.shape.ranks() ||
      !std::all_of(read->view.processes.begin(), read->view.processes.end(), is_rank))
    return fail(errc::invalid_argument,
                "{} is not a serialised {} mesh; pass the unchanged result of to_bytes or to_json",
                excerpt(value), wants_actors ? "actor" : "process");
  SHARDWIRE_TRY(host, runtime.meshes());
  auto directory = host->directory_of(read->record);
  for (const auto& [rank, generation, address] : read->known)
    if (is_rank(rank))
      directory->learn(rank, generation, address);
  return mesh_access::make<Mesh>(directory, read->view, wants_actors ? read->actor : "");
}

template <class Mesh>
std::string basic_mesh<Mesh>::to_bytes() const {
  return dump(to_json());
}

template <class Mesh>
expected<Mesh> basic_mesh<Mesh>::from_bytes(const runtime_ref& runtime, std::string_view bytes) {
  return from_json(runtime, parse_json(bytes).value_or(json{}));
}

template class basic_mesh<actor_mesh>;
template class basic_mesh<proc_mesh>;

} // namespace shardwire
