#include "shardwire/tensor/plan/weight_catalog.hpp"

#include <algorithm>
#include <set>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/core/aliasing.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/limits.hpp"
#include "shardwire/tensor/plan/coverage.hpp"
#include "shardwire/tensor/planner.hpp"

namespace shardwire {
namespace {

/// Turns a list of weights into a catalog, and the buffers that its entries refer to.
class cataloguer {
public:
  explicit cataloguer(const offer_options& options)
      : options_(options), replicated_(options.replicated) {}

  expected<weight_catalog> run(const weights& tensors, expected<byte_range> (*check)(const view&)) {
    SHARDWIRE_CHECK(check_tensor_count(tensors.size()));
    wide_ = buffers_named(tensors, options_.wide);
    rounded_ = buffers_named(tensors, options_.rounded);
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
    const auto& original = one.memory.geometry;
    auto is_among = [&](const std::set<dims>& buffers) {
      return !buffers.empty() && buffers.contains(buffer_key(one.memory));
    };
    auto memory = options_.as_copies
                      ? copy_of(original, is_among(wide_) ? std::nullopt : options_.narrow_to)
                      : original;
    bool is_narrowed = memory.type != original.type &&
                       size_of(memory.type) <= size_of(original.type) && !is_among(rounded_);
    memory.offset = 0;
    if (!one.part && !one.global_shape.empty() && one.global_shape != memory.shape)
      return fail(errc::invalid_argument,
                  "it has shape {} and the global shape {}, but no offset; use weight::shard_at",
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
                        std::move(part.memory), claim_of(one), is_narrowed};
      SHARDWIRE_CHECK(check_form(form));
      placed += form.region.elements();
      if (form.region.elements() == 0)
        continue;
      if (one.memory.owner.use_count() == 0)
        return fail(errc::invalid_argument,
                    "its memory must outlive transfers that are under way; set view::owner");
      builder_.add(name, std::move(form), buffer_for(one, name, memory.type));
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
    return replicated_.matches(one.name) ? claim::replica : claim::whole;
  }

  static dims buffer_key(const view& memory) {
    const auto& layout = memory.geometry;
    dims key{reinterpret_cast<intptr_t>(memory.data()), static_cast<int64_t>(layout.type)};
    key.insert(key.end(), layout.shape.begin(), layout.shape.end());
    key.insert(key.end(), layout.strides.begin(), layout.strides.end());
    return key;
  }

  /// Tied names share one copy, so what is said of one holds for all.
  static std::set<dims> buffers_named(const weights& tensors,
                                      const std::vector<std::string>& globs) {
    glob_set named{globs};
    std::set<dims> keys;
    for (const auto& one : tensors)
      if (named.matches(one.name))
        keys.insert(buffer_key(one.memory));
    return keys;
  }

  uint32_t buffer_for(const weight& one, uint32_t name, dtype offered_type) {
    auto [position, is_new] = buffers_.try_emplace(buffer_key(one.memory), result_.buffers.size());
    if (is_new) {
      result_.buffers.push_back(one.memory);
      result_.first_names.push_back(name);
      result_.offered_types.push_back(offered_type);
      result_.write_counters.push_back(one.write_counter);
    }
    return position->second;
  }

  const offer_options& options_;
  glob_set replicated_;
  catalog_builder builder_;
  std::map<dims, uint32_t> buffers_;
  std::set<dims> wide_;
  std::set<dims> rounded_;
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
