#include "shardwire/transport/memory/span_index.hpp"

#include <unistd.h>

#include <boost/icl/interval_map.hpp>
#include <boost/icl/interval_set.hpp>

namespace shardwire {
namespace {

using interval = boost::icl::right_open_interval<uintptr_t>;

interval to_interval(address_range range) {
  return {reinterpret_cast<uintptr_t>(range.begin), reinterpret_cast<uintptr_t>(range.end)};
}

address_range to_range(const interval& addresses) {
  return {reinterpret_cast<std::byte*>(addresses.lower()),
          reinterpret_cast<std::byte*>(addresses.upper())};
}

} // namespace

/// The number of tensors that hold each address.
struct span_index::holds {
  boost::icl::interval_map<uintptr_t, int64_t, boost::icl::partial_absorber, std::less,
                           boost::icl::inplace_plus, boost::icl::inter_section, interval>
      counts;
};

address_range round_to_granules(address_range range, const segment& home) {
  address_range whole{home.address, home.address + home.size};
  if (!home.expandable)
    return whole;
  static const auto page = static_cast<size_t>(::getpagesize());
  auto granule = static_cast<int64_t>(std::min(home.granule > 0 ? home.granule : page, home.size));
  range = range.within(whole);
  return address_range{whole.begin + (range.begin - whole.begin) / granule * granule,
                       whole.begin + (range.end - whole.begin + granule - 1) / granule * granule}
      .within(whole);
}

span_index::span_index() : holds_(std::make_unique<holds>()) {}

span_index::~span_index() = default;

span_index::span_map::const_iterator span_index::first_ending_after(std::byte* address) const {
  auto found = spans_.upper_bound(address);
  return found != spans_.begin() && std::prev(found)->second.range.end > address ? std::prev(found)
                                                                                 : found;
}

std::optional<std::vector<pin::part>> span_index::cover(address_range range) const {
  std::vector<pin::part> parts;
  for (auto next = first_ending_after(range.begin); !range.empty(); ++next) {
    if (next == spans_.end() || next->first > range.begin)
      return std::nullopt;
    parts.push_back({range.within(next->second.range), next->second.home});
    range.begin = parts.back().range.end;
  }
  return parts;
}

std::vector<pin::part> span_index::within(address_range range) const {
  std::vector<pin::part> parts;
  for (auto next = first_ending_after(range.begin); next != spans_.end() && next->first < range.end;
       ++next)
    parts.push_back({range.within(next->second.range), next->second.home});
  return parts;
}

std::optional<address_range> span_index::first_gap(address_range range,
                                                   address_range bounds) const {
  auto next = first_ending_after(range.begin);
  for (; next != spans_.end() && next->first <= range.begin && !range.empty(); ++next)
    range.begin = next->second.range.end;
  if (range.empty())
    return std::nullopt;
  return bounds.within({next == spans_.begin() ? bounds.begin : std::prev(next)->second.range.end,
                        next == spans_.end() ? bounds.end : next->first});
}

void span_index::insert(span added) {
  auto range = added.range;
  for (auto next = first_ending_after(range.begin);
       next != spans_.end() && next->first < range.end;) {
    auto old = std::move(spans_.extract(next++).mapped());
    for (auto rest :
         {address_range{old.range.begin, range.begin}, address_range{range.end, old.range.end}})
      if (!rest.empty())
        spans_.emplace(rest.begin, old).first->second.range = rest;
  }
  spans_.emplace(range.begin, std::move(added));
}

void span_index::erase(const region& home) {
  for (auto next = spans_.lower_bound(home.range.begin);
       next != spans_.end() && next->first < home.range.end;)
    next = next->second.home.get() == &home ? spans_.erase(next) : std::next(next);
}

address_range span_index::kept_mapped_by(address_range range) const {
  const auto& first = first_ending_after(range.begin)->second.origin;
  const auto& last = first_ending_after(range.end - 1)->second.origin;
  if (first.size == 0)
    return range;
  return {round_to_granules(range, first).begin, round_to_granules(range, last).end};
}

void span_index::hold(address_range range) {
  holds_->counts.add({to_interval(range), 1});
}

void span_index::release(address_range range) {
  holds_->counts.subtract({to_interval(range), 1});
}

bool span_index::is_held(address_range range) const {
  return boost::icl::contains(holds_->counts, to_interval(range));
}

std::vector<address_range> span_index::confirmed_parts(const span& old,
                                                       const segment_scan& seen) const {
  bool same_scanner = old.scanner == seen.scanner;
  if (same_scanner && seen.releases && old.releases == seen.releases)
    return {old.range};
  boost::icl::interval_set<uintptr_t, std::less, interval> confirmed;
  for (const auto& now : seen.within(old.range))
    if (same_scanner && now.backing != 0 && now.backing == old.origin.backing &&
        now.device == old.origin.device)
      confirmed.add(to_interval(old.range.within({now.address, now.address + now.size})));
  if (!boost::icl::contains(confirmed, to_interval(old.range)))
    for (auto [held, end] = holds_->counts.equal_range(to_interval(old.range)); held != end; ++held)
      confirmed.add(to_interval(old.range.within(to_range(held->first))));
  std::vector<address_range> parts;
  for (const auto& part : confirmed)
    parts.push_back(to_range(part));
  return parts;
}

std::vector<std::shared_ptr<const region>> span_index::reconcile(const segment_scan& seen) {
  std::vector<std::shared_ptr<const region>> damaged;
  for (auto& [begin, old] : std::exchange(spans_, {})) {
    auto parts = confirmed_parts(old, seen);
    if (parts.size() != 1 || parts.front() != old.range)
      damaged.push_back(old.home);
    if (old.scanner == seen.scanner)
      old.releases = seen.releases;
    for (auto part : parts)
      spans_.emplace_hint(spans_.end(), part.begin, old)->second.range = part;
  }
  return damaged;
}

} // namespace shardwire
