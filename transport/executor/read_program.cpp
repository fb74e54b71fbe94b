#include "shardwire/transport/executor/read_program.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/transport/engine/transfer.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire {

void program_builder::read(handle source, view target) {
  direct_.push_back({std::move(source), std::move(target)});
}

expected<void> program_builder::read_and_cast(const handle& source, const view& target,
                                              const std::string& tensor) {
  if (source.geometry().type == target.geometry.type) {
    read(source, target);
    return {};
  }
  // Cut by the source's bytes, since those wait in the slot.
  for (auto& [here, there] : cut_into_blocks(target.geometry, source.geometry(), slot_bytes_)) {
    SHARDWIRE_TRY(block, source.with(there));
    auto& last = add_part(cast_, {0, there, there.type}, target.with(std::move(here)));
    last.sources.push_back(std::move(block));
    last.tensors.push_back(tensor);
  }
  return {};
}

void program_builder::pack(uint32_t buffer, const geometry& from, const view& target) {
  for (auto& block : cut_into_blocks(from, target.geometry, slot_bytes_))
    add_part(packed_, {buffer, std::move(block.from), target.geometry.type},
             target.with(std::move(block.to)));
}

chunk& program_builder::add_part(std::vector<chunk>& chunks, pack_part part, view target) const {
  auto element = size_of(part.type);
  auto bytes = part.from.elements() * element;
  part.position = chunks.empty() ? 0 : (chunks.back().bytes + element - 1) / element * element;
  if (chunks.empty() || part.position + bytes > slot_bytes_) {
    chunks.emplace_back();
    part.position = 0;
  }
  auto& last = chunks.back();
  last.runs += runs_of(target.geometry);
  last.bytes = part.position + bytes;
  last.parts.push_back(std::move(part));
  last.targets.push_back(std::move(target));
  return last;
}

expected<read_program> program_builder::finish() {
  read_program made{std::nullopt, std::move(packed_)};
  std::ranges::move(cast_, std::back_inserter(made.chunks));
  if (!direct_.empty()) {
    SHARDWIRE_TRY(prepared, batch::content::of(direction::read, direct_, true));
    made.direct = batch::content::wrap(prepared);
  }
  return made;
}

} // namespace shardwire
