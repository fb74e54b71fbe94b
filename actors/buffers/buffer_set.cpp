#include "shardwire/actors/buffers/buffer_set.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/device/lookup_scope.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/transport/memory/page_identity.hpp"
#include "shardwire/transport/shm/shareable_segment.hpp"
#include "shardwire/transport/shm/shm_channel.hpp"

namespace shardwire {
namespace {

/// Done when the last copy of these views has let go of its owner.
future<void> watch_owners(std::vector<view>& views) {
  promise<void> released;
  std::shared_ptr<void> watch{nullptr, [released](void*) { released.set({}); }};
  for (auto& one : views)
    if (one.owner.use_count() > 0)
      one.owner = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
          watch, std::move(one.owner));
  return released.get_future();
}

bool is_held_by_pages(const buffer_descriptor& buffer, const pin& memory) {
  if (buffer.is_on_gpu())
    return memory.holds_pages() || buffer.route(shm_name) != nullptr;
  return check_pages(memory) != page_state::same;
}

bool is_all_on_host(const buffer_set& memory) {
  return std::ranges::all_of(memory.views,
                             [](const view& one) { return one.device.kind == device_kind::cpu; });
}

bool check_buffer_set(const buffer_table& table, const buffer_set& kept, host_pages rule) {
  lookup_scope once_each;
  return std::ranges::all_of(kept.exposed, [&](const buffer& one) {
    const auto& about = one.handle().descriptor();
    auto memory = table.memory_of(about);
    return memory && (!is_held_by_pages(about, *memory) ||
                      (about.is_on_gpu() ? check_pages(*memory) == page_state::same
                                         : rule == host_pages::probed_by_reads));
  });
}

} // namespace

future<buffer_set_ptr> expose_buffer_set(engine& transfers, std::vector<view> views,
                                         const weight_catalog* named) {
  auto made = std::make_shared<buffer_set>(buffer_set{random_id(), views});
  made->names.resize(views.size());
  for (size_t i = 0; named != nullptr && i < views.size(); ++i)
    made->names[i] = named->name_of(i);
  auto& core = transfers.core();
  auto finish = [&core, made](const pin_list& pins) -> expected<buffer_set_ptr> {
    lookup_scope once_each;
    for (size_t i = 0; i < pins.size(); ++i) {
      SHARDWIRE_TRY(
          opened, core.expose(made->views[i], {access_rights::read_only, made->names[i]}, pins[i]));
      made->is_held_by_pages |= is_held_by_pages(opened.handle().descriptor(), *pins[i]);
      made->exposed.push_back(std::move(opened));
      for (const auto& part : pins[i]->parts)
        if (auto home = part.home->range.shareable.lock();
            home && (made->segments.empty() || made->segments.back().lock() != home))
          made->segments.push_back(home);
    }
    return made;
  };
  core.segments->forget_unproved(views);
  made->released = watch_owners(views);
  return core.with_deadline(core.registrar(std::move(views)).then(finish));
}

expected<buffer_set_ptr> expose_locally(engine& transfers, const weight_catalog& tensors) {
  auto made = std::make_shared<buffer_set>(buffer_set{random_id(), tensors.buffers});
  for (size_t i = 0; i < made->views.size(); ++i)
    made->names.push_back(tensors.name_of(i));
  auto& core = transfers.core();
  auto is_local = [](const auto& one) { return one->name() == "local"; };
  if (std::ranges::none_of(core.backends, is_local))
    return made;
  lookup_scope once_each;
  for (size_t i = 0; i < made->views.size(); ++i) {
    const auto& tensor = made->views[i];
    auto range = range_of(tensor);
    auto home = std::make_shared<region>(region{{range}});
    for (const auto& one : core.backends)
      home->registrations.push_back(is_local(one) ? one->register_memory(home->range)
                                                  : unexpected{error{errc::unavailable}});
    auto memory = std::make_shared<const pin>(pin{tensor.owner, range, {{range, home}}});
    SHARDWIRE_TRY(opened,
                  core.expose(tensor, {access_rights::read_only, tensors.name_of(i)}, memory));
    made->exposed.push_back(std::move(opened));
  }
  return made;
}

future<void> close_buffer_set(engine& transfers, const buffer_set_ptr& ended) {
  for (const auto& one : ended->exposed)
    one.drop();
  if (is_all_on_host(*ended) || ended->released.done())
    return future<void>::of({});
  promise<void> result;
  auto& core = transfers.core();
  auto patience = std::min(core.options.max_hold, core.options.frozen_after);
  core.with_deadline(ended->released, patience).on_done([result](const auto&) { result.set({}); });
  return result.get_future();
}

future<bool> has_same_pages(engine& transfers, const buffer_set_ptr& kept, host_pages rule) {
  if (std::ranges::any_of(kept->segments, &std::weak_ptr<shareable_segment>::expired))
    return future<bool>::of(false);
  if (!kept->is_held_by_pages)
    return future<bool>::of(true);
  auto& core = transfers.core();
  if (is_all_on_host(*kept))
    return future<bool>::of(check_buffer_set(*core.buffers, *kept, rule));
  promise<bool> result;
  core.on_map_thread([result, table = core.buffers, own = kept, rule]() mutable {
    bool is_same = check_buffer_set(*table, *std::exchange(own, {}), rule);
    result.set(is_same);
  });
  return core.with_deadline(result.get_future());
}

bool is_all_shareable(const std::vector<view>& views) {
  return std::all_of(views.begin(), views.end(), [](const view& one) {
    auto hull = *one.geometry.hull();
    return one.device.kind == device_kind::cuda ||
           shareable_segment::find(one.base + hull.begin, hull.size()) != nullptr;
  });
}

} // namespace shardwire
