#include "shardwire/services/sync/digests.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_digest.hpp"

namespace shardwire::sync {

digest_part part_of_entry(const catalog& contents, const buffer_set& memory, uint32_t entry,
                          const digest_form& form) {
  const auto& held = contents.entries[entry];
  const auto& whole = contents.forms[held.form];
  auto within = whole.memory_of(form.region);
  within.offset += held.offset;
  auto part = digest_part::of(memory.part(held.buffer, std::move(within)), whole.global_shape,
                              form.region.offset);
  part.type = form.type;
  part.samples = form.samples;
  return part;
}

digest_future start_digests(engine& transfers, std::vector<digest_part> parts, uint64_t seed) {
  return digest_in_background(transfers,
                              std::make_shared<std::vector<digest_part>>(std::move(parts)), seed);
}

std::vector<std::string> names_of_buffers(const catalog& contents, const buffer_mask& flags) {
  std::vector<std::string> names;
  for (const auto& entry : contents.entries)
    if (flags[entry.buffer] && (names.empty() || names.back() != contents.name_of(entry)))
      names.push_back(contents.name_of(entry));
  return names;
}

} // namespace shardwire::sync
