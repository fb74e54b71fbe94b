#include "shardwire/services/sync/source/lease_deltas.hpp"

#include <algorithm>

namespace shardwire::sync {

deltas lease_deltas::assign(const delta_log::chains& chains) {
  *this = {};
  deltas sizes;
  int64_t end = 0;
  for (const auto& [chain, readers] : chains) {
    auto begin = end;
    for (size_t i = 0; chain && i < chain->size(); ++i)
      if (const auto& one = (*chain)[i]; !one->empty()) {
        deltas_.push_back(one);
        ends_.push_back(end += std::ssize(*one));
      }
    sizes.bytes.push_back(chain ? std::optional{end - begin} : std::nullopt);
    sizes.readers.push_back(readers);
  }
  return sizes;
}

expected<std::pair<buffer_set_ptr, pack>> lease_deltas::to_pack(const pack_deltas& asked) const {
  auto memory = std::make_shared<buffer_set>();
  pack request{asked.ticket, asked.slot};
  for (const auto& [buffer, from, type, position] : asked.parts) {
    auto range = from.hull();
    if (!range || ends_.empty() || range->begin < 0 || range->end > ends_.back() || position < 0 ||
        position > ends_.back())
      return unexpected{unreadable_message()};
    auto index = std::ranges::upper_bound(ends_, range->begin) - ends_.begin();
    for (auto next = range->begin; next < range->end; next = ends_[index++]) {
      auto delta = std::const_pointer_cast<std::string>(deltas_[index]);
      auto* first = delta->data() + delta->size() - (ends_[index] - next);
      auto part = view::dense(first, dtype::u8, {std::min(ends_[index], range->end) - next}, delta);
      request.parts.push_back({static_cast<uint32_t>(memory->views.size()), part.geometry,
                               dtype::u8, position + next - range->begin});
      memory->views.push_back(std::move(part));
    }
  }
  return std::pair{buffer_set_ptr{memory}, std::move(request)};
}

} // namespace shardwire::sync
