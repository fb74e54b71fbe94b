#include "shardwire/transport/buffer_table.hpp"

#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/net/token.hpp"
#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire {
namespace {

constexpr uint32_t words_per_page = 8192;

} // namespace

void buffer_table::open(peer_id owner, backend_list backends,
                        std::function<void(uint64_t)> on_revoke) {
  owner_ = std::move(owner);
  backends_ = std::move(backends);
  on_revoke_ = std::move(on_revoke);
  // Random, so that no word of another incarnation matches, even through a reused key.
  last_generation_ = random_id() >> 1;
}

expected<uint32_t> buffer_table::take_slot() {
  if (!free_slots_.empty()) {
    auto id = free_slots_.back();
    free_slots_.pop_back();
    return id;
  }
  if (slots_.size() == pages_.size() * words_per_page) {
    SHARDWIRE_TRY(segment, shareable_segment::create(words_per_page * sizeof(uint64_t)));
    memory_range range{segment->base(), segment->size(), {}, segment};
    pages_.push_back({segment, std::make_shared<region>(register_everywhere(backends_, range))});
  }
  slots_.emplace_back();
  return slots_.size() - 1;
}

std::atomic_ref<uint64_t> buffer_table::guard_word(uint32_t id) const {
  auto* words = reinterpret_cast<uint64_t*>(pages_[id / words_per_page].segment->base());
  return std::atomic_ref{words[id % words_per_page]};
}

expected<std::vector<buffer_route>> buffer_table::routes_to(const pin& memory, uint32_t id,
                                                            access_rights rights) const {
  const auto& page = pages_[id / words_per_page];
  auto* word = page.segment->base() + id % words_per_page * sizeof(uint64_t);
  pin guard{nullptr, word, word + sizeof(uint64_t), {page.registered}};
  std::vector<buffer_route> routes;
  expected<void> usable;
  for (size_t i = 0; i < backends_.size(); ++i) {
    usable = memory.usable_by(i, rights).and_then([&] { return guard.usable_by(i, rights); });
    if (usable)
      routes.push_back({std::string{backends_[i]->name()}, memory.extents(i), guard.extents(i)[0]});
  }
  if (routes.empty())
    return unexpected{usable.error()};
  return routes;
}

expected<buffer> buffer_table::add(const view& tensor, std::shared_ptr<const pin> memory,
                                   const buffer_options& options) {
  std::lock_guard lock{mutex_};
  if (closed_)
    return fail(errc::cancelled, "the runtime has ended");
  SHARDWIRE_TRY(id, take_slot());
  auto routes = routes_to(*memory, id, options.rights);
  if (!routes) {
    free_slots_.push_back(id);
    return unexpected{routes.error()};
  }
  auto generation = ++last_generation_;
  auto layout = tensor.geometry;
  layout.offset =
      layout.elements() > 0 ? (tensor.data() - memory->begin) / size_of(layout.type) : 0;
  auto descriptor = std::make_shared<buffer_descriptor>(
      buffer_descriptor{owner_, id, generation, options.rights, tensor.device,
                        memory->end - memory->begin, options.name, std::move(*routes)});
  slots_[id] = {new buffer_record{std::move(memory), generation, options.rights},
                [weak = weak_from_this()](const buffer_record* ended) {
                  delete ended;
                  if (auto self = weak.lock()) {
                    std::lock_guard counting{self->mutex_};
                    --self->records_;
                    self->released_.notify_all();
                  }
                }};
  ++live_;
  ++records_;
  guard_word(id).store(generation);
  return buffer{*handle::make(std::move(descriptor), std::move(layout)),
                [weak = weak_from_this(), slot = id, generation] {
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
  if (way == direction::write && slots_[id]->rights != access_rights::read_write)
    return tl::unexpected{errc::access};
  slots_[id]->lent = true;
  return slots_[id];
}

void buffer_table::drop(uint32_t id, uint64_t generation) {
  std::shared_ptr<buffer_record> record; // Outlives the lock: releasing it runs the user's code.
  std::lock_guard lock{mutex_};
  if (!slots_[id] || slots_[id]->generation != generation)
    return;
  record = std::move(slots_[id]);
  record->dropped = true;
  guard_word(id).store(0);
  // Readers must see this before any store that reuses the memory.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  free_slots_.push_back(id);
  --live_;
  if (record->lent)
    on_revoke_(generation);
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
  std::unique_lock lock{mutex_};
  return released_.wait_for(lock, timeout, [this] { return records_ == 0; });
}

void buffer_table::add_counters(counters& figures) const {
  std::lock_guard lock{mutex_};
  figures.buffers = live_;
  figures.quarantined_buffers = records_ - live_;
}

} // namespace shardwire
