#include "shardwire/services/sync/source/group_table.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire::sync {

bool group_table::add(client_id client, const group_progress& said) {
  auto& whole = groups_.try_emplace(said.group, group{said.size}).first->second;
  if (said.size != whole.size || said.rank < 0 || said.rank >= whole.size ||
      !whole.members.try_emplace(said.rank, member{client, said.ticket}).second) {
    auto clash =
        make_failure(errc::invalid_argument,
                     "rank {} of {} does not fit the others that pull in this group; give "
                     "each generator a group name of its own, and each rank its own number",
                     said.rank, said.size);
    self_.notify(client, ended{said.ticket, clash});
    end(said.group, clash);
    return false;
  }
  places_[said.ticket] = {said.group, said.rank};
  return true;
}

void group_table::update(client_id client, const group_progress& said) {
  if (said.is_first && !add(client, said))
    return;
  auto place = places_.find(said.ticket);
  if (place == places_.end())
    return; // Its group has ended, and it has been told.
  auto [name, rank] = place->second;
  if (said.starts_again)
    return end(name, error{errc::stale_handle, "a rank of this generator has to plan again"});
  auto& whole = groups_.at(name);
  bool is_higher = said.version > whole.version;
  if (is_higher) {
    whole.version = said.version;
    whole.filled_ranks = 0;
  }
  auto& filled = whole.members.at(rank).filled;
  if (said.is_filled && std::exchange(filled, said.version) != said.version)
    whole.filled_ranks += said.version == whole.version ? 1 : 0;
  bool is_done = whole.filled_ranks == whole.size;
  if (whole.has_all_ranks() && (said.is_first || is_higher || is_done))
    tell_all(whole);
  else if (said.is_first)
    self_.notify(client, group_state{said.ticket});
  if (is_done)
    end(name, std::nullopt);
}

void group_table::tell_all(const group& whole) {
  for (const auto& [rank, one] : whole.members)
    self_.notify(one.client,
                 group_state{one.ticket, true, whole.version, whole.filled_ranks == whole.size});
}

void group_table::end(const std::string& name, const std::optional<error>& failure) {
  auto whole = groups_.extract(name);
  for (const auto& [rank, one] : whole.mapped().members) {
    places_.erase(one.ticket);
    if (failure)
      self_.notify(one.client, ended{one.ticket, *failure});
  }
}

void group_table::leave(uint64_t ticket) {
  auto place = places_.extract(ticket);
  if (!place)
    return;
  const auto& [name, rank] = place.mapped();
  auto& whole = groups_.at(name);
  bool had_begun = whole.has_all_ranks();
  whole.members.erase(rank);
  if (had_begun || whole.members.empty())
    end(name, make_failure(errc::cancelled,
                           "rank {} of this generator failed its pull, or ended; see its error, "
                           "and pull again on every rank",
                           rank));
}

bool group_table::is_filling(int64_t version) const {
  return std::ranges::any_of(groups_, [&](const auto& one) {
    return one.second.has_all_ranks() && one.second.version == version;
  });
}

void group_table::lose(client_id client) {
  std::vector<uint64_t> tickets;
  for (const auto& [name, whole] : groups_)
    for (const auto& [rank, one] : whole.members)
      if (one.client == client)
        tickets.push_back(one.ticket);
  for (auto ticket : tickets)
    leave(ticket);
}

} // namespace shardwire::sync
