#include "shardwire/services/sync/source/packer.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/transport/device/background_copy.hpp"

namespace shardwire::sync {

packer::packer(engine& transfers, staging_plan sizes) : transfers_(transfers), sizes_(sizes) {
  auto make_ring = [&transfers](device_context home, int64_t bytes) {
    auto memory = home.allocate(bytes);
    if (!memory)
      return failed_future<slot_memory>(memory.error());
    return expose_buffer_set(transfers, {*memory}).then([](const buffer_set_ptr& ring) {
      return expected<slot_memory>{{ring->views.front(), nullptr, ring->exposed.front()}};
    });
  };
  rings_ = std::make_shared<staging_pool>(sizes.ring_bytes(), sizes.rings, 1, make_ring);
}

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

future<packed> packer::fill(uint64_t client, buffer_set_ptr memory, pack asked) {
  SHARDWIRE_CO_CHECK(check(*memory, asked));
  if (!by_ticket_.contains(asked.ticket)) {
    SHARDWIRE_CO_TRY(home,
                     sizes_.is_on_host ? device_context{} : device_context::beside(memory->views));
    // By the number of readers and not by demand, so that no reader's second pull registers
    // anything.
    readers_.insert(client);
    rings_->reserve(std::ssize(readers_), home);
    by_ticket_.emplace(asked.ticket, rings_->take(asked.ticket, home));
  }
  SHARDWIRE_CO_TRY(ring, observe(by_ticket_.at(asked.ticket)));
  std::vector<conversion> work;
  work.reserve(asked.parts.size());
  for (const auto& part : asked.parts)
    work.push_back({memory->part(part.buffer, part.from),
                    dense_at(ring->bytes, asked.slot * sizes_.slot_bytes + part.position, part.type,
                             part.from.shape),
                    part.type != part.from.type ? memory->names[part.buffer] : ""});
  SHARDWIRE_CO_CHECK(convert_in_background(transfers_, std::move(work)));
  co_return packed{ring->exposed.handle().to_bytes()};
}

void packer::end(uint64_t ticket) {
  if (auto ended = by_ticket_.extract(ticket))
    ended.mapped().cancel();
}

std::vector<uint64_t> packer::in_the_way() const {
  std::vector<uint64_t> users;
  if (rings_->is_starving_someone())
    for (const auto& [ticket, ring] : by_ticket_)
      if (ring.done())
        users.push_back(ticket);
  return users;
}

} // namespace shardwire::sync
