#include "shardwire/transport/verbs/verbs_registrar.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

uint32_t verbs_registration::local_key(uint32_t rail) const {
  if (rail < local_keys.size())
    return local_keys[rail];
  std::lock_guard lock{mutex};
  return on_spare_rails.at(rail)->lkey;
}

bool verbs_registration::is_on_spare(uint32_t rail) const {
  std::lock_guard lock{mutex};
  return on_spare_rails.contains(rail);
}

expected<std::unique_ptr<registration>> verbs_registrar::register_memory(
    const memory_range& range) {
  // A segment is registered once for all uses, so it gets every right that its pages allow.
  auto result = register_on_chosen(range, true);
  if (!result && result.error().code == errc::access && range.device.kind == device_kind::cpu)
    return register_on_chosen(range, false);
  return result;
}

expected<std::unique_ptr<registration>> verbs_registrar::register_on_chosen(
    const memory_range& range, bool writable) {
  auto result = std::make_unique<verbs_registration>();
  if (range.device.kind != device_kind::cpu) {
    SHARDWIRE_TRY(room, gpu_.reserve(range));
    result->room_in_window = room;
  }
  result->range = range;
  result->rails = rails_;
  result->remote_base = reinterpret_cast<uintptr_t>(range.begin);
  result->writable = writable;
  auto chosen = std::span{rails_}.first(chosen_);
  bool any_works = std::ranges::any_of(chosen, [](const auto& port) { return !port->broken; });
  for (const auto& port : chosen) {
    if (port->broken && any_works) { // No queue pair will ever use its keys.
      result->keys.push_back(0);
      result->local_keys.push_back(0);
      continue;
    }
    SHARDWIRE_TRY(registered, register_on(*port, range, writable));
    result->keys.push_back(registered->rkey);
    result->local_keys.push_back(registered->lkey);
    result->regions.push_back(std::move(registered));
  }
  return result;
}

expected<void> verbs_registrar::extend(const verbs_registration& made, uint32_t spare_rail) {
  if (made.is_on_spare(spare_rail))
    return {};
  SHARDWIRE_TRY(registered, register_on(*rails_[spare_rail], made.range, made.writable));
  std::lock_guard lock{made.mutex};
  made.on_spare_rails.try_emplace(spare_rail, std::move(registered));
  return {};
}

expected<verbs_ptr<ibv_mr>> verbs_registrar::register_on(const rail& port,
                                                         const memory_range& range, bool writable) {
  return range.device.kind != device_kind::cpu
             ? gpu_.register_on(port, range)
             : port.register_memory(range.begin, range.size(),
                                    port.rights_for(range.size(), writable));
}

} // namespace shardwire
