#include "shardwire/services/store/contents.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"

namespace shardwire::storage {

contents describe(const weights& tensors, const catalog& copies) {
  contents made{encode(*copies.names), sync::encode_entries(copies)};
  for (const auto& one : tensors)
    if (one.memory.geometry.elements() == 0)
      made.empties.push_back({one.name, one.memory.geometry.type,
                              one.part ? one.global_shape : one.memory.geometry.shape});
  return made;
}

expected<value_index> value_index::of(const std::vector<share>& shares) {
  value_index index;
  for (const auto& one : shares)
    SHARDWIRE_CHECK(index.add(one.tensors));
  return index;
}

expected<void> value_index::add(const contents& share) {
  auto names = catalogs.empty() ? catalog{}.names : catalogs.back().names;
  if (!share.names.empty() && share.names != last_names_) {
    auto own = std::make_shared<catalog::name_list>();
    if (!decode(share.names, *own))
      return unexpected{unreadable_message()};
    names = std::move(own);
    last_names_ = share.names;
  }
  SHARDWIRE_TRY(listed, sync::decode_entries(share.entries, names));
  for (const auto& entry : listed.entries)
    if (const auto& name = listed.name_of(entry); !tensors.contains(name))
      tensors[name] = {listed.forms[entry.form].memory.type, listed.forms[entry.form].global_shape};
  for (const auto& [name, type, shape] : share.empties)
    tensors.try_emplace(name, whole_tensor{type, shape});
  catalogs.push_back(std::move(listed));
  return {};
}

std::vector<const catalog*> value_index::sources() const {
  std::vector<const catalog*> all;
  all.reserve(catalogs.size());
  for (const auto& one : catalogs)
    all.push_back(&one);
  return all;
}

expected<void> value_index::check_complete() const {
  catalog_builder whole;
  uint32_t buffer = 0;
  for (const auto& [name, one] : tensors)
    whole.add(whole.add_name(name),
              {one.shape, box::whole(one.shape), geometry::dense(one.type, one.shape)}, buffer++);
  return plan_reads(sources(), whole.finish()).map([](const read_plan&) {});
}

expected<opened_map> opened_map::of(const storage_map& map) {
  opened_map opened;
  opened.map_ = &map;
  for (const auto& one : map.blobs) {
    SHARDWIRE_TRY(memory, handle::from_bytes(one.memory));
    opened.handles_.push_back(std::move(memory));
  }
  return opened;
}

expected<handle> opened_map::locate(uint32_t buffer, geometry within) const {
  if (buffer >= map_->blob_of.size() || buffer >= map_->position_of.size() ||
      map_->blob_of[buffer] >= handles_.size())
    return unexpected{unreadable_message()};
  within.offset += map_->position_of[buffer] / size_of(within.type);
  return handles_[map_->blob_of[buffer]].with(std::move(within));
}

} // namespace shardwire::storage
