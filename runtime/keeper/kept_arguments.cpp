#include "shardwire/runtime/keeper/kept_arguments.hpp"

#include <sstream>

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/attachments.hpp"

namespace shardwire {
namespace {

std::set<int64_t> attachments_of_actors(const json& orders) {
  std::set<int64_t> ids;
  for (const auto& order : orders)
    ids.insert(attachment_id(order.at("arguments")));
  return ids;
}

} // namespace

expected<json> kept_arguments::answer(const rpc_endpoint::call& asked) {
  std::string verb;
  int64_t id = 0;
  int64_t rank = 0;
  int64_t position = 0;
  int64_t length = 0;
  std::istringstream{asked.endpoint} >> verb >> id >> rank >> position >> length;
  if (verb == "release") {
    if (auto found = copies_.find(id);
        found != copies_.end() && !found->second.ranks_with_actor.contains(rank))
      release(id, rank);
    return json{};
  }
  if (verb == "get")
    return json::from_cbor(copies_.at(id).chunks.at(position));
  if (verb != "hold" && verb != "put")
    return fail(errc::protocol, "a keeper cannot {} arguments; run one release", verb);
  auto& kept = copies_[id];
  kept.ranks.insert(rank);
  if (verb == "put" && position == kept.size) {
    kept.chunks[position] = asked.encoded_arguments;
    kept.size += length;
  }
  return json(kept.size);
}

void kept_arguments::note_actors(int64_t rank, const json& before, const json& now) {
  auto needed = attachments_of_actors(now);
  for (auto id : needed)
    if (auto found = copies_.find(id); found != copies_.end())
      found->second.ranks_with_actor.insert(rank);
  for (auto id : attachments_of_actors(before))
    if (!needed.contains(id))
      release(id, rank);
}

void kept_arguments::keep_only(int64_t rank, const json& actors) {
  auto needed = attachments_of_actors(actors);
  for (auto next = copies_.begin(); next != copies_.end();)
    if (auto id = (next++)->first; !needed.contains(id))
      release(id, rank);
}

void kept_arguments::release(int64_t id, int64_t rank) {
  auto found = copies_.find(id);
  if (found != copies_.end() && found->second.ranks.erase(rank) > 0 && found->second.ranks.empty())
    copies_.erase(found);
}

} // namespace shardwire
