#include "shardwire/services/sync/reader/delta_fetch.hpp"

#include <set>

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/digests.hpp"
#include "shardwire/services/sync/reader/reading.hpp"
#include "shardwire/tensor/core/slabs.hpp"

namespace shardwire::sync {

namespace {

std::vector<box> cut_for_deltas(uint32_t, const box& region) {
  slab_grid slabs{region.shape, ask_deltas::largest_box};
  std::vector<box> parts;
  for (int64_t number = 0; number < slabs.count(); ++number) {
    auto& part = parts.emplace_back(slabs.at(number));
    for (size_t i = 0; i < part.offset.size(); ++i)
      part.offset[i] += region.offset[i];
  }
  return parts;
}

/// Sets each item's delta, if it has one.
future<void> read_deltas(execution& run, lease& held, int64_t own_slot_bytes, ask_deltas asked,
                         std::vector<std::optional<view>>& found) {
  found.resize(asked.items.size());
  SHARDWIRE_CO_TRY(said, held.ask(std::move(asked)));
  int64_t total = 0;
  for (auto bytes : said.bytes)
    if (said.bytes.size() != found.size() || bytes.value_or(0) < 0 ||
        __builtin_add_overflow(total, bytes.value_or(0), &total))
      co_return unexpected{unreadable_message()};
  SHARDWIRE_CO_TRY(all, view::allocate(dtype::u8, {total}));
  const auto& about = held.to().about();
  program_builder builder{std::min(own_slot_bytes, about.slot_bytes)};
  if (total > 0)
    builder.pack(0, all.geometry, all);
  SHARDWIRE_CO_TRY(program, builder.finish());
  program_owner owner{about.id, about.where.transport};
  owner.pack = [&held](const chunk& content, uint32_t slot) {
    auto begin = content.parts.front().from.offset;
    return held.ask(pack_deltas{0, slot, begin, begin + content.bytes})
        .then([&held, slot](const packed& ring) { return slot_in(ring, held, slot); });
  };
  SHARDWIRE_CO_CHECK(execute(run, program, std::move(owner)));
  int64_t next = 0;
  for (size_t i = 0; i < said.bytes.size(); ++i)
    if (auto bytes = said.bytes[i])
      found[i] = dense_at(all, std::exchange(next, next + *bytes), dtype::u8, {*bytes});
  co_return {};
}

} // namespace

future<fetched_deltas> fetch_deltas(subscriber_state& own, execution& run, const agreement& leases,
                                    const buffer_mask& needed) {
  auto& plan = leases.plan();
  const auto& wanted = own.wanted.contents;
  fetched_deltas result{buffer_mask(needed.size())};
  auto has_deltas = [](const source_plan& one) { return one.from()->about().has_deltas; };
  if (std::ranges::none_of(plan.shares, has_deltas))
    co_return result;
  if (!plan.delta_pieces) {
    SHARDWIRE_CO_TRY(pieces, cut_into_pieces(plan, wanted, cut_for_deltas));
    plan.delta_pieces = std::make_shared<std::vector<piece>>(std::move(pieces));
  }
  std::vector<const piece*> asked;
  std::vector<digest_part> parts;
  for (const auto& one : *plan.delta_pieces)
    if (needed[buffer_of(wanted, one)] && has_deltas(plan.shares[one.share])) {
      asked.push_back(&one);
      if (own.has_written)
        parts.push_back(own_part(wanted, own.live.memory(), one));
    }
  SHARDWIRE_CO_TRY(sums, start_digests(own.self.transfers(), parts));

  auto requests = requests_about(wanted, plan.shares.size(), asked);
  std::vector<std::vector<std::optional<view>>> answers(requests.size());
  std::vector<future<void>> reads;
  size_t first = 0; // Pieces are in the order of their shares.
  for (size_t share = 0; share < requests.size(); ++share) {
    ask_deltas request{0, std::move(requests[share].forms), std::move(requests[share].items)};
    if (request.items.empty())
      continue;
    for (size_t i = 0; own.has_written && i < request.items.size(); ++i)
      request.held.push_back(sums[first++]);
    auto& held = *leases.lease_of(share);
    reads.push_back(blamed_on(
        held, "compared with the last",
        read_deltas(run, held, run.landing->slot_bytes, std::move(request), answers[share])));
  }
  SHARDWIRE_CO_CHECK(all_or_cancel(reads));

  std::set<const piece*> with_delta;
  std::vector<view> encoded;
  size_t next = 0;
  for (auto& of_share : answers)
    for (auto& delta : of_share) {
      if (const auto* one = asked[next]; delta && own.has_written) {
        with_delta.insert(one);
        result.patched[buffer_of(wanted, *one)] = true;
        result.patches.push_back({std::move(parts[next]), sums[next],
                                  wanted.name_of(wanted.entries[one->read.target_entry])});
        result.bytes += encoded.emplace_back(std::move(*delta)).geometry.bytes();
      }
      ++next;
    }
  for (const auto& one : *plan.delta_pieces)
    if (result.patched[buffer_of(wanted, one)] && !with_delta.contains(&one))
      result.rest.push_back(one);
  SHARDWIRE_CO_CHECK(decode_in_background(own.self.transfers(), encoded, result.patches));
  co_return result;
}

} // namespace shardwire::sync
