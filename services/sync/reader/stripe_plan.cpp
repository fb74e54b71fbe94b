#include "shardwire/services/sync/reader/stripe_plan.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/listing.hpp"
#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/tensor/kernels/digest_terms.hpp"

namespace shardwire::sync {

namespace {

constexpr int64_t smallest_slab = 64 << 10; // These two are in elements.
constexpr int64_t largest_slab = 8 << 20;
constexpr int64_t slabs_per_stripe = 4; // At least. So stripes come out about equal.
constexpr int64_t samples_in_model = 4096;

/// One element in every so many of a tensor, from a place that its name decides.
void add_samples(const binding_form& form, uint64_t seed, int64_t spacing,
                 std::vector<uint32_t>& samples) {
  seed = mix_bits(seed + static_cast<uint64_t>(form.memory.type));
  auto elements = element_count(form.global_shape);
  for (int64_t start = 0; start < elements; start += spacing) {
    auto number = random_at(seed + start);
    auto place = start + static_cast<int64_t>(number % spacing);
    if (place < elements && overlap(form.region, {index_at(form.global_shape, place),
                                                  dims(form.global_shape.size(), 1)}))
      samples.push_back(number >> 32);
  }
}

} // namespace

expected<stripe_plan> stripe_plan::of(sync_plan& plan, const catalog& wanted) {
  int64_t elements = 1;
  for (const auto& one : tensors_in(catalogs_of(plan.listed)))
    elements += element_count(one.shape);
  auto count = stripe_count(elements);
  auto slab_elements =
      std::clamp<int64_t>(elements / count / slabs_per_stripe, smallest_slab, largest_slab);
  stripe_plan made{fingerprint(encode(plan.swarm, elements))};
  made.stripes.resize(count);
  uint32_t next_piece = 0;
  auto cut = [&](uint32_t target_entry, const box& region) {
    const auto& entry = wanted.entries[target_entry];
    slab_grid slabs{wanted.forms[entry.form].global_shape, slab_elements};
    auto first = short_fingerprint(wanted.name_of(entry)) % count;
    std::vector<box> parts;
    for (auto slab : slabs.overlapping(region)) {
      parts.push_back(intersect(slabs.at(slab), region));
      made.stripes[(first + slab) % count].push_back(next_piece++);
    }
    return parts;
  };
  SHARDWIRE_TRY(all, cut_into_pieces(plan, wanted, cut));
  made.pieces = std::move(all);
  for (const auto& entry : wanted.entries)
    if (!wanted.ties.contains(entry.name))
      add_samples(wanted.forms[entry.form], short_fingerprint(wanted.name_of(entry)),
                  elements / samples_in_model + 1, made.samples);
  std::ranges::sort(made.samples);
  return made;
}

std::vector<box> stripe_plan::find_in(const catalog& relay, const buffer_mask& withheld,
                                      const catalog& wanted, uint32_t target_entry,
                                      std::vector<box> missing, std::vector<box_read>& reads) {
  auto [numbering, is_new] = numberings.try_emplace(relay.names);
  if (is_new) {
    std::unordered_map<std::string_view, uint32_t> numbers;
    for (uint32_t i = 0; i < relay.names->size(); ++i)
      if (!relay.ties.contains(i)) // Their stripes go by the first name.
        numbers[(*relay.names)[i]] = i;
    for (const auto& name : *wanted.names)
      numbering->second.push_back(numbers.contains(name) ? std::optional{numbers[name]}
                                                         : std::nullopt);
  }
  const auto& own = wanted.forms[wanted.entries[target_entry].form];
  auto name = numbering->second[wanted.entries[target_entry].name];
  if (!name)
    return missing;
  for (const auto& entry :
       std::ranges::equal_range(relay.entries, *name, {}, &catalog_entry::name)) {
    const auto& form = relay.forms[entry.form];
    if (form.memory.type != own.memory.type || form.global_shape != own.global_shape ||
        (entry.buffer < withheld.size() && withheld[entry.buffer]))
      continue;
    for (auto& hole : std::exchange(missing, {})) {
      if (!overlap(hole, form.region)) {
        missing.push_back(std::move(hole));
        continue;
      }
      reads.push_back({static_cast<uint32_t>(&entry - relay.entries.data()), target_entry,
                       intersect(hole, form.region)});
      append_difference(hole, reads.back().region, missing);
    }
  }
  return missing;
}

std::string host_of(const peer_id& peer) {
  if (peer.endpoints.empty())
    return {};
  const auto& first = peer.endpoints.front();
  return first.is_loopback() ? std::to_string(peer.network) : first.host;
}

} // namespace shardwire::sync
