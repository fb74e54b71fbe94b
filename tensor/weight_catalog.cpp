#include "shardwire/tensor/weight_catalog.hpp"

#include <algorithm>

#include "shardwire/tensor/aliasing.hpp"
#include "shardwire/tensor/cast.hpp"
#include "shardwire/tensor/coverage.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/limits.hpp"
#include "shardwire/tensor/planner.hpp"
#include "shardwire/tensor/text.hpp"

namespace shardwire {
namespace {

class cataloguer {
public:
  explicit cataloguer(const offer_options& options) : options_(options) {}

  expected<weight_catalog> run(const weights& tensors, expected<byte_range> (*check)(const view&)) {
    SHARDWIRE_CHECK(check_tensor_count(tensors.size()));
    for (const auto& one : tensors) {
      SHARDWIRE_CHECK(check_name(one.name));
      if (auto added = check(one.memory).and_then([&](auto) { return add(one); }); !added)
        return fail_tensor(added.error().code, one.name, "{}", added.error().cause);
    }
    result_.contents = builder_.finish();
    result_.contents.empty_names = std::move(empty_names_);
    return std::move(result_);
  }

private:
  expected<void> add(const weight& one) {
    auto name = builder_.add_name(one.name);
    auto memory =
        options_.as_copies ? copy_of(one.memory.geometry, options_.narrow_to) : one.memory.geometry;
    memory.offset = 0;
    if (!one.part && !one.global_shape.empty() && one.global_shape != memory.shape)
      return fail(errc::invalid_argument,
                  "it has shape {} within {}, and no place there; use weight::shard_at",
                  to_string(memory.shape), to_string(one.global_shape));
    if (std::ranges::count(one.part ? one.global_shape : memory.shape, 0) > 0)
      empty_names_.push_back(name);
    manifest parts;
    SHARDWIRE_CHECK(bind_shard(parts, {}, one.part ? one.global_shape : memory.shape,
                               one.part ? *one.part : *shard_of(memory.shape, {}, {}, 0), 0,
                               memory));
    int64_t placed = 0;
    for (auto& part : parts) {
      binding_form form{std::move(part.global_shape), std::move(part.region),
                        std::move(part.memory), claim_of(one)};
      SHARDWIRE_CHECK(check_form(form));
      placed += form.region.elements();
      if (form.region.elements() == 0)
        continue;
      if (one.memory.owner.use_count() == 0)
        return fail(errc::invalid_argument,
                    "its memory must outlive transfers that are under way; set view::owner");
      builder_.add(name, std::move(form), buffer_for(one.memory, name));
    }
    if (placed != memory.elements())
      return fail(errc::plan, "its boxes have {} elements and its memory {}; correct the shard",
                  placed, memory.elements());
    return {};
  }

  claim claim_of(const weight& one) const {
    if (one.partial)
      return claim::partial;
    if (one.part)
      return claim::shard;
    return matches_any(options_.replicated, one.name) ? claim::replica : claim::whole;
  }

  uint32_t buffer_for(const view& memory, uint32_t name) {
    const auto& layout = memory.geometry;
    dims key{reinterpret_cast<intptr_t>(memory.data()), static_cast<int64_t>(layout.type)};
    key.insert(key.end(), layout.shape.begin(), layout.shape.end());
    key.insert(key.end(), layout.strides.begin(), layout.strides.end());
    auto [position, is_new] = buffers_.try_emplace(std::move(key), result_.buffers.size());
    if (is_new) {
      result_.buffers.push_back(memory);
      result_.first_names.push_back(name);
    }
    return position->second;
  }

  const offer_options& options_;
  catalog_builder builder_;
  std::map<dims, uint32_t> buffers_;
  std::vector<uint32_t> empty_names_;
  weight_catalog result_;
};

} // namespace

weight weight::shard_at(std::string name, view memory, dims global_shape, dims offset) {
  auto shape = memory.geometry.shape;
  shard part{shape, {{{std::move(offset), shape}, dims(shape.size())}}};
  return {std::move(name), std::move(memory), std::move(global_shape), std::move(part)};
}

geometry copy_of(const geometry& buffer, std::optional<dtype> narrow_to) {
  return geometry::dense(narrowed(buffer.type, narrow_to.value_or(buffer.type)), buffer.shape);
}

expected<weight_catalog> catalog_offered(const weights& tensors, const offer_options& options) {
  return cataloguer{options}.run(tensors, check_readable);
}

expected<weight_catalog> catalog_wanted(const weights& tensors) {
  SHARDWIRE_TRY(result, cataloguer{{}}.run(tensors, check_writable));
  const auto& contents = result.contents;
  std::vector<view> parts;
  std::vector<const catalog_entry*> entries;
  for (const auto& entry : contents.entries) {
    if (contents.forms[entry.form].kind == claim::partial)
      return fail_tensor(errc::plan, contents.name_of(entry),
                         "a destination cannot be partial; shard or replicate it");
    if (contents.ties.contains(entry.name))
      continue;
    parts.push_back({result.buffers[entry.buffer].data(), contents.forms[entry.form].memory});
    parts.back().geometry.offset = entry.offset;
    entries.push_back(&entry);
  }
  if (auto pair = find_overlap(parts))
    return fail_tensor(errc::plan, contents.name_of(*entries[pair->second]),
                       "its destination overlaps that of '{}'; give each its own memory, or the "
                       "very same view if they are tied",
                       contents.name_of(*entries[pair->first]));
  return std::move(result);
}

} // namespace shardwire
