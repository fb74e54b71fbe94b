#include "shardwire/tensor/planner.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"

namespace shardwire {

catalog catalog_of(const manifest& bindings) {
  catalog_builder builder;
  for (const auto& one : bindings)
    builder.add(builder.add_name(one.name), {one.global_shape, one.region, one.memory}, one.buffer);
  auto result = builder.finish();
  result.ties.clear(); // Whoever writes a manifest numbers its buffers as they please.
  return result;
}

expected<void> bind_shard(manifest& bindings, const std::string& name, const dims& global_shape,
                          const shard& held, uint32_t buffer, const geometry& memory) {
  if (memory.shape != held.shape)
    return fail_tensor(errc::invalid_argument, name,
                       "the shard has shape {} but its memory {}; allocate it to match",
                       to_string(held.shape), to_string(memory.shape));
  for (const auto& part : held.parts) {
    SHARDWIRE_TRY(local, memory.block(part.local_offset, part.global.shape));
    bindings.push_back({name, global_shape, part.global, buffer, std::move(local)});
  }
  return {};
}

int64_t plan::bytes() const {
  int64_t total = 0;
  for (const auto& piece : pieces)
    total += piece.to.bytes();
  return total;
}

expected<plan> make_plan(std::span<const manifest> sources, const manifest& wanted,
                         const plan_options& options) {
  std::vector<catalog> offered;
  std::vector<const catalog*> pointers;
  offered.reserve(sources.size());
  for (const auto& source : sources)
    pointers.push_back(&offered.emplace_back(catalog_of(source)));
  auto targets = catalog_of(wanted);
  SHARDWIRE_TRY(made, plan_reads(pointers, targets, options));
  plan result;
  for (uint32_t source = 0; source < sources.size(); ++source)
    for (const auto& read : made.by_source[source]) {
      auto [from, to] = made.memory_of(read, offered[source], targets);
      bool is_direct = made.forms[read.form].why == pack_reason::none;
      result.pieces.push_back({source, offered[source].entries[read.source_entry].buffer,
                               targets.entries[read.target_entry].buffer,
                               is_direct ? transfer_method::direct : transfer_method::packed,
                               std::move(from), std::move(to)});
    }
  return result;
}

} // namespace shardwire
