#include "shardwire/services/sync/source/packer.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/transport/device/background_copy.hpp"

namespace shardwire::sync {

expected<void> packer::check(const buffer_set& memory, const pack& asked) const {
  auto fits = [&](const pack_part& part) {
    auto hull = part.from.hull();
    auto size = byte_count(part.type, part.from.shape);
    if (!hull || !size || part.buffer >= memory.views.size())
      return false;
    auto whole = memory.views[part.buffer].geometry;
    whole.offset = 0;
    return part.from.type == whole.type && check_cast(whole.type, part.type) &&
           hull->begin >= whole.hull()->begin && hull->end <= whole.hull()->end &&
           part.position >= 0 && part.position <= sizes_.slot_bytes - *size;
  };
  if (asked.slot >= ring_slots || !std::all_of(asked.parts.begin(), asked.parts.end(), fits))
    return fail(errc::access,
                "a request to pack reaches outside the weights; report this as a bug");
  return {};
}

expected<void> packer::add(line_id line, buffer_set_ptr memory, pack asked) {
  SHARDWIRE_CHECK(check(*memory, asked));
  readers_.insert(line);
  SHARDWIRE_CHECK(grow(*memory));
  waiting_.push_back({line, std::move(memory), std::move(asked)});
  return {};
}

/// By the number of readers and not by demand, so that no reader's second pull registers anything.
expected<void> packer::grow(const buffer_set& beside) {
  while (std::ssize(rings_) < std::min(sizes_.rings, std::ssize(readers_))) {
    SHARDWIRE_TRY(home, sizes_.is_on_host ? device_context{} : device_context::beside(beside.views));
    SHARDWIRE_TRY(memory, home.allocate(sizes_.ring_bytes()));
    rings_.push_back({box_.watch(expose_buffer_set(box_.transfers(), {memory}))});
  }
  return {};
}

void packer::end(uint64_t ticket) {
  waiting_.remove_if([&](const order& one) { return one.asked.ticket == ticket; });
  for (auto& one : rings_)
    if (one.user == ticket)
      one.user = 0;
}

packer::ring* packer::ring_for(uint64_t ticket) {
  ring* free = nullptr;
  for (auto& one : rings_) {
    if (one.user == ticket)
      return &one;
    if (free == nullptr && one.user == 0 && one.copies == 0)
      free = &one;
  }
  if (free != nullptr)
    free->user = ticket;
  return free;
}

void packer::start(const order& next, ring& into) {
  auto memory = *into.memory.get();
  const auto& [ticket, slot, parts] = next.asked;
  std::vector<conversion> work;
  work.reserve(parts.size());
  for (const auto& part : parts)
    work.push_back({next.memory->part(part.buffer, part.from),
                    dense_at(memory->views.front(), slot * sizes_.slot_bytes + part.position,
                             part.type, part.from.shape),
                    part.type != part.from.type ? next.memory->names[part.buffer] : ""});
  ++into.copies;
  running_.push_back({next.line,
                      &into,
                      {ticket, slot, memory->exposed.front().handle().to_bytes()},
                      box_.watch(convert_in_background(box_.transfers(), std::move(work)))});
}

std::vector<ended> packer::advance() {
  std::vector<ended> failed;
  running_.remove_if([&](const copy& one) {
    if (!one.done.done())
      return false;
    --one.into->copies;
    if (one.into->user != one.answer.ticket)
      return true;
    if (auto copied = one.done.get(); !copied)
      failed.push_back({one.answer.ticket, copied.error()});
    else
      box_.send(one.line, to_bytes(reply{one.answer}));
    return true;
  });
  std::optional<error> trouble;
  rings_.remove_if([&](const ring& one) {
    if (!one.memory.done() || one.memory.get())
      return false;
    trouble = one.memory.get().error();
    return true;
  });
  waiting_.remove_if([&](const order& next) {
    auto* into = ring_for(next.asked.ticket);
    if (into != nullptr && into->memory.done() && into->memory.get())
      start(next, *into);
    else if (trouble && rings_.empty())
      failed.push_back({next.asked.ticket, *trouble});
    else
      return false;
    return true;
  });
  return failed;
}

std::vector<uint64_t> packer::in_the_way() const {
  std::vector<uint64_t> users;
  for (const auto& one : rings_)
    if (one.user != 0)
      users.push_back(one.user);
  bool someone_waits = std::any_of(waiting_.begin(), waiting_.end(), [&](const order& one) {
    return std::find(users.begin(), users.end(), one.asked.ticket) == users.end();
  });
  return someone_waits ? users : std::vector<uint64_t>{};
}

} // namespace shardwire::sync
