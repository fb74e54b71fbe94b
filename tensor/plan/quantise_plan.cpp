#include "shardwire/tensor/plan/quantise_plan.hpp"

#include <set>

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"

namespace shardwire {

namespace {

/// The cells' places in the row-major order of any shape that holds them all.
dims places_of(const shared_area& area, const quantised_box& place) {
  auto shape =
      area.what == shared_area::kind::matrices ? place.all().matrices().shape : place.whole;
  dims places{0};
  for (size_t i = 0; i < shape.size(); ++i)
    for (auto outer : std::exchange(places, {}))
      for (int64_t step = 0; step < area.cells.shape[i]; ++step)
        places.push_back(outer * shape[i] + area.cells.offset[i] + step);
  return places;
}

void widen_to(std::optional<box>& bounds, const box& part) {
  bounds = bounds.value_or(part);
  for (size_t i = 0; i < part.offset.size(); ++i) {
    auto end = std::max(bounds->offset[i] + bounds->shape[i], part.offset[i] + part.shape[i]);
    bounds->offset[i] = std::min(bounds->offset[i], part.offset[i]);
    bounds->shape[i] = end - bounds->offset[i];
  }
}

bool have_same_matrices(const dims& left, const dims& right) {
  return left.size() >= 2 && left.size() == right.size() &&
         std::equal(left.begin(), left.end() - 2, right.begin());
}

/// Keeps a few of the places where a batch could end, at which `elements` have been quantised.
std::vector<quantised_share::batch> choose_batches(const std::vector<quantised_share::batch>& ends,
                                                   const dims& elements, size_t least_items) {
  // A smaller batch is quantised in about the time that its messages take.
  constexpr int64_t least_elements = 8 << 20;
  auto size = std::max<int64_t>(elements.back() / quantised_share::most_batches, least_elements);
  std::vector<quantised_share::batch> chosen;
  int64_t done = 0;
  for (size_t i = least_items; i < ends.size(); ++i)
    if (elements[i] - done >= size && elements.back() - elements[i] >= size / 2) {
      chosen.push_back(ends[i]);
      done = elements[i];
    }
  chosen.push_back(ends.back());
  return chosen;
}

} // namespace

expected<quantise_plan> quantise_plan::of(const quantised_targets& targets,
                                          const catalog_list& sources) {
  quantise_plan made;
  made.sources_ = sources;
  auto add = [&](const std::string& name) {
    if (made.numbers_.try_emplace(name, made.tensors_.size()).second)
      made.tensors_.push_back({name});
  };
  for (const auto& [name, one] : targets.all()) {
    add(name);
    if (!traits_of(one.format).matrix_suffix.empty())
      std::ranges::for_each(targets.group_of(name), add);
  }
  made.find_holders();
  made.find_groups(targets);
  SHARDWIRE_CHECK(made.make_offers());
  return made;
}

const binding_form& quantise_plan::form_of(holder one) const {
  const auto& contents = *sources_[one.source];
  return contents.forms[contents.entries[one.entry].form];
}

void quantise_plan::find_holders() {
  for (uint32_t source = 0; source < sources_.size(); ++source) {
    const auto& contents = *sources_[source];
    auto [numbering, is_new] = numbering_.try_emplace(contents.names.get());
    for (size_t i = 0; is_new && i < contents.names->size(); ++i) {
      auto found = numbers_.find((*contents.names)[i]);
      numbering->second.push_back(found != numbers_.end() ? std::optional{found->second}
                                                          : std::nullopt);
    }
    for (uint32_t entry = 0; entry < contents.entries.size(); ++entry)
      if (auto tensor = numbering->second[contents.entries[entry].name];
          tensor && is_castable(form_of({source, entry}).memory.type))
        tensors_[*tensor].holders.push_back({source, entry});
  }
}

void quantise_plan::find_groups(const quantised_targets& targets) {
  for (const auto& [name, target] : targets.all()) {
    auto& own = tensors_[numbers_.at(name)];
    if (own.holders.empty())
      continue;
    own.target = &target;
    own.format = target.format;
    if (traits_of(target.format).matrix_suffix.empty())
      continue;
    std::vector<std::string> names;
    for (auto& other : targets.group_of(name))
      if (auto& member = tensors_[numbers_.at(other)];
          !member.holders.empty() &&
          have_same_matrices(form_of(member.holders.front()).global_shape,
                             form_of(own.holders.front()).global_shape)) {
        member.format = target.format;
        own.group.push_back(numbers_.at(other));
        names.push_back(std::move(other));
      }
    own.group_id = names.size() > 1 ? short_fingerprint(encode(names)) : 0;
  }
}

expected<void> quantise_plan::make_offers() {
  std::map<const catalog::name_list*,
           std::pair<std::vector<quantise_rule>, std::shared_ptr<catalog::name_list>>>
      by_names;
  for (const auto& [original, numbering] : numbering_) {
    auto& [rules, names] = by_names[original];
    names = std::make_shared<catalog::name_list>(*original);
    for (uint32_t name = 0; name < numbering.size(); ++name) {
      const auto* own = numbering[name] ? &tensors_[*numbering[name]] : nullptr;
      if (own == nullptr || own->target == nullptr)
        continue;
      if (own->target->obstacle)
        return unexpected{*own->target->obstacle};
      rules.push_back({name, own->format, own->group_id, own->target->reads_matrix_scale});
      (*names)[name] = own->target->codes_name;
      const auto& format = traits_of(own->format);
      for (auto suffix :
           {format.block_suffix, own->target->reads_matrix_scale ? format.matrix_suffix : ""})
        if (!suffix.empty())
          names->push_back(own->name + std::string{suffix});
    }
    std::set<std::string_view> seen;
    for (const auto& name : *names)
      if (!seen.insert(name).second)
        return fail_tensor(errc::plan, name,
                           "a source offers it, and quantising would make a tensor of the same "
                           "name; drop the source's tensor with `rename`");
  }
  for (const auto& one : sources_) {
    const auto& [rules, names] = by_names.at(one->names.get());
    SHARDWIRE_TRY(offer, quantised_offer::of(*one, rules));
    offer.contents.names = names;
    shares.push_back({rules, std::make_shared<quantised_offer>(std::move(offer))});
  }
  return {};
}

quantise_plan::catalog_list quantise_plan::offers() const {
  catalog_list all;
  for (const auto& one : shares)
    all.emplace_back(one.offer, &one.offer->contents);
  return all;
}

expected<void> quantise_plan::add_reads(const read_plan& reads) {
  std::vector<std::set<uint32_t>> used(shares.size());
  auto use = [&](uint32_t source, uint32_t entry) {
    const auto& offer = *shares[source].offer;
    if (auto item = offer.item_of(offer.contents.entries[entry].buffer))
      used[source].insert(*item);
  };
  for (const auto& compared : reads.comparisons)
    for (auto [source, entry] : compared.replicas)
      use(source, entry);
  for (uint32_t source = 0; source < shares.size(); ++source) {
    auto& share = shares[source];
    const auto& contents = *sources_[source];
    int64_t last_compared = used[source].empty() ? -1 : int64_t{*used[source].rbegin()};
    for (const auto& read : reads.by_source[source])
      use(source, read.source_entry);
    share.items.assign(used[source].begin(), used[source].end());
    std::vector<quantised_share::batch> ends(1);
    dims elements{0};
    for (auto item : share.items) {
      const auto& [entry, rule] = share.offer->items[item];
      SHARDWIRE_TRY(place, place_of(contents.forms[entry.form], rule.format));
      add_needs(share, *numbering_.at(contents.names.get())[entry.name], place);
      ends.push_back({ends.size(), share.needed_slots.size()});
      elements.push_back(elements.back() + place.region.elements());
    }
    share.batches = choose_batches(
        ends, elements, std::ranges::upper_bound(share.items, last_compared) - share.items.begin());
  }
  for (uint32_t tensor = 0; tensor < tensors_.size(); ++tensor)
    if (auto added = add_measuring(tensor); !added)
      return fail_tensor(errc::plan, tensors_[tensor].name, "{}", added.error().cause);
  slot_numbers_.clear();
  return {};
}

std::unordered_map<int64_t, uint32_t>& quantise_plan::slots_for(uint32_t tensor,
                                                                shared_area::kind what) {
  const auto& group = tensors_[tensor].group;
  return slot_numbers_[{what == shared_area::kind::matrices ? group.front() : tensor, what}];
}

void quantise_plan::add_needs(quantised_share& share, uint32_t tensor, const quantised_box& place) {
  for (const auto& area : place.needed()) {
    auto& numbers = slots_for(tensor, area.what);
    for (auto cell : places_of(area, place)) {
      auto [slot, is_new] = numbers.try_emplace(cell, slots);
      slots += is_new ? 1 : 0;
      share.needed_slots.push_back(slot->second);
    }
    if (area.what != shared_area::kind::matrices) {
      widen_to(tensors_[tensor].measured,
               area.what == shared_area::kind::blocks ? place.elements_of(area.cells) : area.cells);
      continue;
    }
    for (auto group = tensors_[tensor].group; auto member : group) {
      auto matrices = box::whole(form_of(tensors_[member].holders.front()).global_shape);
      for (size_t i = 0; i + 2 < matrices.shape.size(); ++i) {
        matrices.offset[i] = place.region.offset[i];
        matrices.shape[i] = place.region.shape[i];
      }
      widen_to(tensors_[member].measured, matrices);
      tensors_[member].group = group;
    }
  }
}

expected<void> quantise_plan::add_measuring(uint32_t tensor) {
  const auto& own = tensors_[tensor];
  if (!own.measured)
    return {};
  std::map<box, holder> distinct;
  for (auto one : own.holders) {
    if (form_of(one).global_shape != form_of(own.holders.front()).global_shape)
      return fail(errc::plan, "its sources disagree on its shape; make them agree");
    SHARDWIRE_CHECK(place_of(form_of(one), own.format));
    if (!overlap(form_of(one).region, *own.measured))
      continue;
    // Of replicas, one that has work already, so that no more sources are leased than must be.
    if (auto [chosen, is_new] = distinct.try_emplace(form_of(one).region, one);
        shares[chosen->second.source].items.empty())
      chosen->second = one;
  }
  std::vector<box> regions;
  int64_t elements = 0;
  for (const auto& [region, one] : distinct) {
    regions.push_back(region);
    elements += intersect(region, *own.measured).elements();
    auto place = *place_of(form_of(one), own.format);
    auto areas = place.measured();
    auto& share = shares[one.source];
    if (!areas.empty())
      share.measured_entries.emplace_back(one.entry, own.format);
    for (const auto& area : areas) {
      const auto& numbers = slots_for(tensor, area.what);
      for (auto cell : places_of(area, place)) {
        auto slot = numbers.find(cell);
        share.measured_slots.push_back(slot != numbers.end() ? slot->second : 0);
      }
    }
  }
  if (auto holes = difference(*own.measured, regions); !holes.empty())
    return fail(errc::plan,
                "no source holds {}, on which a scale depends; add the rank that has that shard",
                to_string(holes.front()));
  if (elements != own.measured->elements())
    return fail(errc::plan,
                "its shards overlap in part, and cut through blocks that share a scale; publish "
                "each element from one shard only");
  return {};
}

} // namespace shardwire
