#include "shardwire/services/sync/source/digest_server.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"

namespace shardwire::sync {

expected<void> digest_server::check(const std::vector<digest_form>& forms,
                                    const std::vector<digest_item>& items) const {
  auto fits = [&](const digest_item& item) {
    if (item.entry >= contents_->entries.size() || item.form >= forms.size() ||
        memory_->views[contents_->entries[item.entry].buffer].base == nullptr)
      return false;
    const auto& held = contents_->forms[contents_->entries[item.entry].form];
    const auto& [region, type, samples] = forms[item.form];
    if (!region.fits(held.global_shape) || samples < 0 || !check_cast(held.memory.type, type))
      return false;
    for (size_t i = 0; i < region.offset.size(); ++i)
      if (auto first = region.offset[i] - held.region.offset[i];
          first < 0 || first + region.shape[i] > held.region.shape[i])
        return false;
    return true;
  };
  if (!std::ranges::all_of(items, fits))
    return fail(errc::access,
                "a request for digests reaches outside the weights; report this as a bug");
  return {};
}

future<digests> digest_server::answer(ask_digests asked) {
  SHARDWIRE_CO_CHECK(check(asked.forms, asked.items));
  bool is_shared = !asked.is_fresh && std::ranges::all_of(asked.forms, [](const auto& form) {
    return form.samples == 0;
  });
  SHARDWIRE_CO_TRY(values, is_shared ? remember(asked) : compute(asked, asked.items));
  digests found{std::move(values)};
  for (const auto& item : asked.items)
    found.write_counts.push_back(
        write_counts_.empty() ? -1 : write_counts_[contents_->entries[item.entry].buffer]);
  co_return found;
}

digest_future digest_server::compute(const ask_digests& asked,
                                     std::span<const digest_item> items) const {
  std::vector<digest_part> parts;
  parts.reserve(items.size());
  for (auto [entry, form] : items)
    parts.push_back(part_of_entry(*contents_, *memory_, entry, asked.forms[form]));
  return start_digests(transfers_, std::move(parts), version_);
}

digest_future digest_server::remember(const ask_digests& asked) {
  // They take turns, so that each finds what those before it have computed.
  SHARDWIRE_CO_TRY(turn, remembering_.take());
  std::vector<uint32_t> numbers;
  numbers.reserve(asked.forms.size());
  for (const auto& form : asked.forms)
    numbers.push_back(form_numbers_.try_emplace(encode(form), form_numbers_.size()).first->second);
  auto key_of = [&](digest_item item) { return uint64_t{item.entry} << 32 | numbers[item.form]; };
  auto missing = asked.items;
  std::erase_if(missing, [&](digest_item item) { return remembered_.contains(key_of(item)); });
  SHARDWIRE_CO_TRY(values, compute(asked, missing));
  for (size_t i = 0; i < missing.size(); ++i)
    remembered_[key_of(missing[i])] = values[i];
  values.clear();
  for (auto item : asked.items)
    values.push_back(remembered_.at(key_of(item)));
  co_return std::move(values);
}

} // namespace shardwire::sync
