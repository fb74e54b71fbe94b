#include "shardwire/services/sync/source/delta_log.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/digests.hpp"
#include "shardwire/tensor/kernels/delta.hpp"
#include "shardwire/transport/device/background_delta.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire::sync {

namespace {

/// A box whose reader has missed this many versions that others took is forgotten.
constexpr int64_t most_missed_rounds = 16;

bool can_have_deltas(const digest_form& form) {
  return has_deltas(form.type) && form.region.elements() > 0 &&
         form.region.elements() <= ask_deltas::largest_box;
}

} // namespace

/// The work of one request, and which box each scan's readers stand for.
struct delta_log::scan_list {
  /// Lists the slabs that some box needs: all boxes for a new version, and otherwise new boxes.
  void add(entry_copy& own, const served_tensors& tensors, uint32_t entry, int64_t version) {
    const auto& described = tensors.contents->entries[entry];
    const auto& form = tensors.contents->forms[described.form];
    bool is_new_version = std::exchange(own.version, version) != version;
    std::map<int64_t, size_t> by_slab;
    for (auto& [region, history] : own.boxes) {
      if (!is_new_version && !history.states.empty())
        continue;
      auto& listed = boxes.emplace_back(listed_box{&history, &region, own.copy.geometry.type});
      for (auto slab : own.slabs.overlapping(relative_to(region, form.region))) {
        auto [place, is_first] = by_slab.try_emplace(slab, scans.size());
        if (is_first)
          add_slab(own, tensors, entry, slab, is_new_version);
        auto& readers = scans[place->second].readers;
        listed.parts.emplace_back(place->second, readers.size());
        readers.push_back({region, !history.states.empty()});
      }
    }
    for (size_t slab = 0; slab < own.is_filled.size(); ++slab)
      own.is_filled[slab] =
          by_slab.contains(static_cast<int64_t>(slab)) || (own.is_filled[slab] && !is_new_version);
  }

  void add_slab(const entry_copy& own, const served_tensors& tensors, uint32_t entry, int64_t slab,
                bool is_new_version) {
    using enum delta_scan::task;
    const auto& described = tensors.contents->entries[entry];
    const auto& form = tensors.contents->forms[described.form];
    auto region = own.slabs.at(slab);
    auto copy = *own.copy.block(region.offset, region.shape);
    for (size_t i = 0; i < region.offset.size(); ++i)
      region.offset[i] += form.region.offset[i];
    now.push_back(part_of_entry(*tensors.contents, *tensors.memory, entry, {region}).memory);
    auto what = !own.is_filled[slab] ? fill : is_new_version ? compare : digest;
    bool is_cast = form.memory.type != copy.geometry.type;
    scans.push_back({what, form.global_shape, std::move(region), std::move(copy),
                     is_cast ? tensors.contents->name_of(described) : ""});
  }

  struct listed_box {
    box_history* history = nullptr;
    const box* region = nullptr;
    dtype type{};
    std::vector<std::pair<size_t, size_t>> parts; ///< A scan, and a reader of it.
  };

  std::vector<delta_scan> scans;
  std::vector<view> now;
  std::vector<listed_box> boxes;
};

delta_log::entry_copy::entry_copy(view made, int64_t first_version)
    : copy(std::move(made)),
      version(first_version),
      slabs(copy.geometry.shape, ask_deltas::largest_box),
      is_filled(slabs.count()) {}

delta_log::key delta_log::key_of(const served_tensors& tensors, uint32_t entry, dtype type) {
  const auto& described = tensors.contents->entries[entry];
  auto item = tensors.offer ? tensors.offer->item_of(described.buffer) : std::nullopt;
  if (!item)
    return {described.buffer, described.offset, described.form, std::nullopt, type};
  const auto& [origin, rule] = tensors.offer->items[*item];
  auto part = (described.buffer - tensors.offer->first_buffer) % quantised_offer::buffers_each;
  return {origin.buffer, origin.offset, origin.form, std::tuple{rule.format, rule.group, part},
          type};
}

void delta_log::begin_round() {
  ++rounds_;
  for (auto& [name, one] : entries_)
    std::erase_if(one.boxes, [this](const auto& entry) {
      return entry.second.last_asked + most_missed_rounds < rounds_;
    });
  std::erase_if(entries_, [](const auto& entry) { return entry.second.boxes.empty(); });
}

future<delta_log::chains> delta_log::answer(const served_tensors& tensors, int64_t version,
                                            const ask_deltas& asked) {
  SHARDWIRE_CO_TRY(turn, turns_.take());
  if (version > newest_)
    begin_round();
  newest_ = std::max(newest_, version);
  // Its copies are shared with other readers, so it never stops half way.
  SHARDWIRE_CO_CHECK(uncancellable(update(tensors, version, asked)));
  chains found(asked.items.size());
  for (size_t i = 0; i < asked.held.size(); ++i) {
    const auto& [region, type, samples] = asked.forms[asked.items[i].form];
    if (auto own = entries_.find(key_of(tensors, asked.items[i].entry, type));
        own != entries_.end())
      if (auto history = own->second.boxes.find(region); history != own->second.boxes.end())
        found[i] = {chain_of(history->second, asked.held[i], version),
                    history->second.earlier_readers};
  }
  co_return found;
}

void delta_log::add_copies(const served_tensors& tensors, int64_t version,
                           const ask_deltas& asked) {
  std::map<key, std::pair<const view*, geometry>> missing;
  for (auto [entry, form] : asked.items) {
    auto type = asked.forms[form].type;
    const auto& described = tensors.contents->entries[entry];
    if (auto name = key_of(tensors, entry, type);
        can_have_deltas(asked.forms[form]) && !entries_.contains(name))
      missing.try_emplace(
          name, &tensors.memory->views[described.buffer],
          geometry::dense(type, tensors.contents->forms[described.form].region.shape));
  }
  std::vector<view> models;
  dims sizes;
  for (const auto& [name, one] : missing)
    if (one.first->device != device{}) {
      models.push_back(*one.first);
      sizes.push_back(one.second.bytes());
    }
  auto on_gpus = allocate_beside(models, sizes);
  for (size_t next = 0; const auto& [name, one] : missing) {
    const auto& [model, layout] = one;
    // The host stands in for a GPU that has no room. With no copy, readers get whole boxes.
    if (auto copy = model->device != device{} && on_gpus
                        ? (*on_gpus)[next++].with(layout)
                        : view::allocate(layout.type, layout.shape))
      entries_.try_emplace(name, std::move(*copy), version);
  }
}

future<void> delta_log::update(const served_tensors& tensors, int64_t version,
                               const ask_deltas& asked) {
  add_copies(tensors, version, asked);
  std::map<key, uint32_t> touched; // With an entry that has that key.
  for (auto [entry, form] : asked.items) {
    const auto& [region, type, samples] = asked.forms[form];
    auto name = key_of(tensors, entry, type);
    if (auto own = entries_.find(name); can_have_deltas(asked.forms[form]) &&
                                        own != entries_.end() && own->second.version <= version) {
      auto& history = own->second.boxes[region];
      if (std::exchange(history.last_asked, rounds_) != rounds_)
        history.earlier_readers = std::exchange(history.readers, 0);
      ++history.readers;
      touched.emplace(name, entry);
    }
  }
  scan_list work;
  for (const auto& [name, entry] : touched)
    work.add(entries_.at(name), tensors, entry, version);
  SHARDWIRE_AWAIT(scanned, scan_in_background(transfers_, work.scans, work.now, scratch_));
  if (!scanned) {
    for (const auto& [name, entry] : touched)
      entries_.erase(name);
    co_return scanned;
  }
  for (const auto& [history, region, type, places] : work.boxes) {
    std::vector<delta_scan::reader*> parts;
    parts.reserve(places.size());
    for (auto [scan, reader] : places)
      parts.push_back(&work.scans[scan].readers[reader]);
    record(*history, *region, type, version, parts);
  }
  co_return {};
}

void delta_log::record(box_history& history, const box& region, dtype type, int64_t version,
                       const std::vector<delta_scan::reader*>& parts) {
  box_state next{version};
  std::string delta;
  bool has_delta = true;
  for (auto* one : parts) {
    next.sum += one->sum;
    has_delta = has_delta && one->wants_delta;
    delta += std::exchange(one->delta, {});
  }
  auto& states = history.states;
  auto bytes = static_cast<size_t>(region.elements() * size_of(type));
  // A larger delta saves too little for the memory that both sides keep it in.
  if (!has_delta || delta.size() > bytes / 4)
    states.clear();
  else
    next.delta = std::make_shared<std::string>(std::move(delta));
  states.push_back(std::move(next));
  auto kept = [&] {
    size_t sum = 0;
    for (const auto& one : states)
      sum += one.delta ? one.delta->size() : 0;
    return sum;
  };
  while (std::ssize(states) > most_missed_rounds || (states.size() > 2 && kept() > bytes / 16)) {
    states.pop_front();
    states.front().delta.reset();
  }
}

std::optional<std::vector<delta_log::delta_ptr>> delta_log::chain_of(const box_history& history,
                                                                     digest held, int64_t version) {
  std::vector<delta_ptr> chain;
  const auto& states = history.states;
  for (auto state = std::ranges::find(states.rbegin(), states.rend(), version, &box_state::version);
       state != states.rend(); ++state) {
    if (state->sum == held)
      return std::vector<delta_ptr>{chain.rbegin(), chain.rend()};
    chain.push_back(state->delta);
  }
  return std::nullopt;
}

int64_t delta_log::bytes() const {
  int64_t sum = 0;
  for (const auto& [name, one] : entries_) {
    sum += one.copy.geometry.bytes();
    for (const auto& [region, history] : one.boxes)
      for (const auto& state : history.states)
        sum += state.delta ? std::ssize(*state.delta) : 0;
  }
  return sum;
}

} // namespace shardwire::sync
