#include "shardwire/services/sync/source/digest_server.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"

namespace shardwire::sync {

expected<void> digest_server::check(const ask_digests& asked) const {
  auto fits = [&](const digest_item& item) {
    if (item.entry >= contents_->entries.size() || item.form >= asked.forms.size())
      return false;
    const auto& held = contents_->forms[contents_->entries[item.entry].form];
    const auto& [region, type, samples] = asked.forms[item.form];
    if (!region.fits(held.global_shape) || samples < 0 || !check_cast(held.memory.type, type))
      return false;
    for (size_t i = 0; i < region.offset.size(); ++i)
      if (auto first = region.offset[i] - held.region.offset[i];
          first < 0 || first + region.shape[i] > held.region.shape[i])
        return false;
    return true;
  };
  if (!std::all_of(asked.items.begin(), asked.items.end(), fits))
    return fail(errc::access,
                "a request for digests reaches outside the weights; report this as a bug");
  return {};
}

expected<void> digest_server::add(ask_digests asked) {
  SHARDWIRE_CHECK(check(asked));
  bool is_shared = !asked.is_fresh && std::ranges::all_of(asked.forms, [](const auto& form) {
    return form.samples == 0;
  });
  jobs_.push_back({std::move(asked), is_shared});
  return {};
}

void digest_server::end(uint64_t ticket) {
  jobs_.remove_if([&](const job& one) {
    if (one.asked.ticket == ticket && one.running)
      one.running->cancel();
    return one.asked.ticket == ticket && !one.running;
  });
}

void digest_server::start(job& next) {
  const auto& [ticket, forms, items, is_fresh] = next.asked;
  std::vector<uint32_t> numbers;
  for (size_t i = 0; next.is_shared && i < forms.size(); ++i)
    numbers.push_back(
        form_numbers_.try_emplace(encode(forms[i]), form_numbers_.size()).first->second);
  std::vector<digest_part> parts;
  for (size_t i = 0; i < items.size(); ++i) {
    auto [entry, form] = items[i];
    if (next.is_shared &&
        remembered_.contains(next.keys.emplace_back(uint64_t{entry} << 32 | numbers[form])))
      continue;
    next.computed.push_back(i);
    parts.push_back(part_of_entry(*contents_, *memory_, entry, forms[form]));
  }
  next.running = start_digests(box_, std::move(parts), version_);
}

digests digest_server::finish(const job& done, const std::vector<digest>& values) {
  digests answer{done.asked.ticket, done.is_shared ? std::vector<digest>{} : values};
  for (size_t i = 0; done.is_shared && i < values.size(); ++i)
    remembered_[done.keys[done.computed[i]]] = values[i];
  for (auto key : done.keys)
    answer.values.push_back(remembered_.at(key));
  for (const auto& item : done.asked.items)
    answer.write_counts.push_back(
        write_counts_.empty() ? -1 : write_counts_[contents_->entries[item.entry].buffer]);
  return answer;
}

std::vector<std::variant<digests, ended>> digest_server::advance() {
  std::vector<std::variant<digests, ended>> answers;
  // Shared jobs take turns, so that each finds what those before it have computed.
  bool is_turn_taken = false;
  for (auto one = jobs_.begin(); one != jobs_.end();) {
    if (!one->running && !(one->is_shared && is_turn_taken))
      start(*one);
    if (!one->running || !one->running->done()) {
      is_turn_taken = is_turn_taken || one->is_shared;
      ++one;
      continue;
    }
    if (auto values = one->running->get())
      answers.emplace_back(finish(*one, *values));
    else
      answers.emplace_back(ended{one->asked.ticket, values.error()});
    one = jobs_.erase(one);
  }
  return answers;
}

} // namespace shardwire::sync
