#include "shardwire/tensor/plan/name_matching.hpp"

#include <utility>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

template <class Names>
std::string nearest(std::string_view name, const Names& candidates) {
  return fmt::format(
      "[{}]", fmt::join(nearest_names(name, {candidates.begin(), candidates.end()}, 3), ", "));
}

expected<void> fold_ties(const offer_index& offers, const catalog& wanted, const glob_set& ignore,
                         std::vector<uint32_t>& tensors) {
  auto is_ignored = [&](uint32_t tensor) {
    return ignore.matches(std::string{offers.names()[tensor]});
  };
  for (auto [name, first] : wanted.ties) {
    auto other = std::exchange(tensors[name], no_tensor);
    auto& chosen = tensors[first];
    if (other == no_tensor)
      continue;
    if (chosen == no_tensor || (is_ignored(chosen) && !is_ignored(other)))
      chosen = other;
    else if (offers.tie_group(chosen) != offers.tie_group(other) && !is_ignored(other))
      return fail_tensor(
          errc::plan, (*wanted.names)[name],
          "its destination overlaps that of '{}', but the sources hold them as separate tensors; "
          "give each its own memory, or ignore one if they are equal",
          offers.names()[chosen]);
  }
  return {};
}

expected<void> check_all_read(const offer_index& offers, const catalog& wanted,
                              const glob_set& ignore, const std::vector<uint32_t>& tensors) {
  std::vector<bool> is_read(offers.names().size());
  for (auto tensor : tensors)
    if (tensor != no_tensor)
      is_read[offers.tie_group(tensor)] = true;
  std::vector<std::string_view> unread;
  for (uint32_t tensor = 0; tensor < is_read.size(); ++tensor)
    if (auto name = offers.names()[tensor];
        !is_read[offers.tie_group(tensor)] && !ignore.matches(std::string{name}))
      unread.push_back(name);
  if (unread.empty())
    return {};
  return fail_tensor(errc::plan, std::string{unread.front()},
                     "a source offers it{} and no destination reads it; the nearest names are {}; "
                     "add a destination, or ignore it",
                     unread.size() > 1 ? fmt::format(", like {} more,", unread.size() - 1) : "",
                     nearest(unread.front(), *wanted.names));
}

} // namespace

expected<std::vector<uint32_t>> match_names(const offer_index& offers, const catalog& wanted,
                                            const std::optional<std::vector<std::string>>& ignore) {
  auto tensors = offers.find(*wanted.names);
  glob_set ignored{ignore.value_or(std::vector<std::string>{})};
  SHARDWIRE_CHECK(fold_ties(offers, wanted, ignored, tensors));
  for (const auto& entry : wanted.entries)
    if (tensors[entry.name] == no_tensor && !wanted.ties.contains(entry.name) &&
        wanted.forms[entry.form].region.elements() > 0)
      return fail_tensor(errc::plan, wanted.name_of(entry),
                         "no source offers it; the nearest names are {}; correct the destination's "
                         "name, or add the source that has it",
                         nearest(wanted.name_of(entry), offers.names()));
  for (auto name : wanted.empty_names)
    if (tensors[name] != no_tensor && !offers.holdings(offers.spread_of(tensors[name])).empty())
      return fail_tensor(errc::plan, (*wanted.names)[name],
                         "its destination has no elements, but the source's tensor is not empty; "
                         "allocate the destination, or leave it out and ignore the tensor");
  if (ignore)
    SHARDWIRE_CHECK(check_all_read(offers, wanted, ignored, tensors));
  return tensors;
}

} // namespace shardwire
