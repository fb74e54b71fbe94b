#include "shardwire/transport/buffer_table.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/memory/page_identity.hpp"
#include "shardwire/transport/shm/shm_channel.hpp"

namespace shardwire {

expected<void> buffer_table::open(peer_id owner, backend_list backends,
                                  std::shared_ptr<segment_map> segments,
                                  std::function<void(uint64_t)> on_revoke) {
  owner_ = std::move(owner);
  backends_ = std::move(backends);
  on_revoke_ = std::move(on_revoke);
  // Random, so that no word of another incarnation matches, even through a reused key.
  last_generation_ = random_id() >> 1;
  return guards_.open(std::move(segments), owner_.incarnation);
}

expected<std::vector<buffer_route>> buffer_table::routes_to(buffer_record& record) const {
  std::vector<buffer_route> routes;
  expected<void> usable;
  for (size_t i = 0; i < backends_.size(); ++i) {
    if (!(usable = record.memory->usable_by(i, record.options.rights)))
      continue;
    auto& route = routes.emplace_back(
        buffer_route{std::string{backends_[i]->name()}, record.memory->extents(i)});
    // A reader must not reach it through its import of memory that was there before. One in this
    // process imports nothing, and must be in the same context.
    if (record.home != nullptr && route.transport == shm_name)
      route.extents.front().keys = {ordinary_memory_key, gpu_identity(*record.memory),
                                    reinterpret_cast<uintptr_t>(record.home)};
    if (auto joined =
            route.extents.size() > 1 ? backends_[i]->join(*record.memory, i) : std::nullopt) {
      route.extents = {joined->whole};
      record.joined_keys.push_back(joined->keep);
    }
  }
  if (routes.empty() && record.home == nullptr) // GPU memory can be staged.
    return unexpected{usable.error()};
  return routes;
}

expected<extent> buffer_table::guard_extent(const pin& word, std::string_view backend) const {
  size_t index = 0;
  while (backends_[index]->name() != backend)
    ++index;
  SHARDWIRE_CHECK(word.usable_by(index, access_rights::read_only));
  return word.extents(index).front();
}

expected<void> buffer_table::add_guards(std::vector<buffer_route>& routes, uint32_t id) {
  auto word = guards_.locate(id);
  expected<extent> guard;
  std::erase_if(routes, [&](buffer_route& route) {
    guard = guard_extent(word, route.transport);
    route.guard = guard.value_or(extent{});
    return !guard;
  });
  if (routes.empty() && !guard)
    return unexpected{guard.error()};
  return {};
}

expected<extent> buffer_table::probe_word(std::string_view backend) {
  std::lock_guard lock{mutex_};
  return guard_extent(guards_.locate(0), backend);
}

expected<buffer> buffer_table::add(const view& tensor, std::shared_ptr<const pin> memory,
                                   const buffer_options& options) {
  std::unique_ptr<buffer_record> record{new buffer_record{std::move(memory), {}, 0, options}};
  SHARDWIRE_TRY(home, cuda::context_of(tensor));
  record->home = home;
  SHARDWIRE_TRY(routes, routes_to(*record));
  auto layout = tensor.geometry;
  layout.offset =
      layout.elements() > 0 ? (tensor.data() - record->base()) / size_of(layout.type) : 0;

  std::lock_guard lock{mutex_};
  if (closed_)
    return fail(errc::cancelled, "the runtime has ended");
  SHARDWIRE_TRY(id, guards_.take());
  if (auto guarded = add_guards(routes, id); !guarded) {
    guards_.give_back(id);
    return unexpected{guarded.error()};
  }
  auto generation = record->generation = ++last_generation_;
  auto descriptor = std::make_shared<buffer_descriptor>(
      buffer_descriptor{owner_, id, generation, options.rights, tensor.device, record->size(),
                        options.name, std::move(routes)});
  slots_.resize(std::max<size_t>(slots_.size(), id + 1));
  slots_[id] = {record.release(), [tally = records_](const buffer_record* ended) {
                  delete ended;
                  std::lock_guard counting{tally->mutex};
                  --tally->count;
                  tally->fell.notify_all();
                }};
  ++live_;
  ++records_->count;
  guards_.word(id).store(generation);
  slots_[id]->advertised = *handle::make(std::move(descriptor), std::move(layout));
  return buffer{*slots_[id]->advertised, [weak = weak_from_this(), slot = id, generation] {
                  if (auto self = weak.lock())
                    self->drop(slot, generation);
                }};
}

tl::expected<std::shared_ptr<const buffer_record>, errc> buffer_table::lend(uint32_t id,
                                                                            uint64_t generation,
                                                                            direction way) {
  std::lock_guard lock{mutex_};
  if (id >= slots_.size() || !slots_[id] || slots_[id]->generation != generation)
    return tl::unexpected{errc::stale_handle};
  if (way == direction::write && slots_[id]->options.rights != access_rights::read_write)
    return tl::unexpected{errc::access};
  slots_[id]->lent = true;
  return slots_[id];
}

void buffer_table::drop(uint32_t id, uint64_t generation) {
  std::shared_ptr<buffer_record> record; // Outlives the lock: releasing it runs the user's code.
  std::shared_ptr<void> pages;
  std::unique_lock lock{mutex_};
  if (!slots_[id] || slots_[id]->generation != generation)
    return;
  record = std::move(slots_[id]);
  record->dropped = true;
  // An exchange, so that readers see it before any later store that reuses the memory.
  guards_.word(id).exchange(0);
  pages = guards_.give_back(id);
  --live_;
  if (record->lent)
    on_revoke_(generation);
  lock.unlock();
  // A peer may keep the record for a while, but from now on the user may replace its pages.
  if (record->memory->end_hold)
    record->memory->end_hold();
}

std::shared_ptr<const pin> buffer_table::memory_of(const buffer_descriptor& buffer) const {
  std::lock_guard lock{mutex_};
  const auto& record = slots_.at(buffer.id);
  return record && record->generation == buffer.generation ? record->memory : nullptr;
}

void buffer_table::drop_replaced(std::span<const replaced_page> pages) {
  auto is_stale = [&](const pin::part& part) {
    auto first = std::ranges::lower_bound(pages, part.range.begin, {}, &replaced_page::address);
    auto last = std::ranges::lower_bound(pages, part.range.end, {}, &replaced_page::address);
    return part.home->holds_pages &&
           std::any_of(first, last, [&](auto page) { return part.home->number <= page.region; });
  };
  std::vector<std::pair<uint32_t, uint64_t>> stale;
  {
    std::lock_guard lock{mutex_};
    for (uint32_t id = 0; !pages.empty() && id < slots_.size(); ++id)
      if (slots_[id] && std::ranges::any_of(slots_[id]->memory->parts, is_stale))
        stale.emplace_back(id, slots_[id]->generation);
  }
  for (auto [id, generation] : stale)
    drop(id, generation);
}

void buffer_table::close() {
  std::vector<std::pair<uint32_t, uint64_t>> live;
  {
    std::lock_guard lock{mutex_};
    closed_ = true;
    for (uint32_t id = 0; id < slots_.size(); ++id)
      if (slots_[id])
        live.emplace_back(id, slots_[id]->generation);
  }
  for (auto [id, generation] : live)
    drop(id, generation);
}

bool buffer_table::wait_until_released(duration timeout) {
  std::unique_lock lock{records_->mutex};
  return records_->fell.wait_for(lock, timeout, [this] { return records_->count == 0; });
}

std::vector<handle> buffer_table::handles() const {
  std::vector<handle> live;
  std::lock_guard lock{mutex_};
  for (const auto& record : slots_)
    if (record)
      live.push_back(*record->advertised);
  return live;
}

void buffer_table::add_counters(counters& figures) const {
  std::lock_guard lock{mutex_};
  figures.buffers = live_;
  figures.quarantined_buffers = records_->count - live_;
}

} // namespace shardwire
