#include "shardwire/services/sync/reader/delta_fetch.hpp"

#include <ranges>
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

/// A piece that a source is asked about, and its answer.
struct offered_delta {
  const piece* of = nullptr;
  patch made;
  std::optional<int64_t> bytes;
  int64_t offset = 0; ///< Among all the deltas of its source's answer.
  uint32_t readers = 0;
  view encoded;
};

using offered_deltas = std::vector<offered_delta>;

future<void> ask_for_sizes(lease& held, ask_deltas asked, offered_deltas& all) {
  bool has_base = !asked.held.empty();
  SHARDWIRE_CO_TRY(said, held.ask(std::move(asked)));
  if (said.bytes.size() != all.size() || said.readers.size() != all.size())
    co_return unexpected{unreadable_message()};
  int64_t end = 0;
  for (size_t i = 0; has_base && i < all.size(); ++i) {
    all[i].bytes = said.bytes[i];
    all[i].offset = end;
    all[i].readers = said.readers[i];
    if (auto bytes = said.bytes[i].value_or(0);
        bytes < 0 || __builtin_add_overflow(end, bytes, &end))
      co_return unexpected{unreadable_message()};
  }
  co_return {};
}

/// The sources send each reader its own deltas and the pieces that have none, but only one copy of
/// what is relayed.
buffer_mask cheaper_to_relay(const weight_catalog& wanted,
                             const std::vector<offered_deltas>& by_share) {
  std::vector<double> sent(wanted.buffers.size());
  for (const auto& all : by_share)
    for (const auto& one : all) {
      auto bytes = one.bytes.value_or(one.made.target.memory.geometry.bytes());
      sent[buffer_of(wanted.contents, *one.of)] += static_cast<double>(bytes) * one.readers;
    }
  buffer_mask found(sent.size());
  for (size_t i = 0; i < sent.size(); ++i)
    found[i] = sent[i] > static_cast<double>(wanted.buffers[i].geometry.bytes());
  return found;
}

future<void> read_deltas(execution& run, lease& held, offered_deltas& all) {
  std::vector<std::pair<int64_t, int64_t>> ranges; // Offsets and sizes, with neighbours joined.
  int64_t total = 0;
  for (const auto& one : all) {
    if (ranges.empty() || ranges.back().first + ranges.back().second != one.offset)
      ranges.emplace_back(one.offset, 0);
    ranges.back().second += *one.bytes;
    total += *one.bytes;
  }
  SHARDWIRE_CO_TRY(memory, view::allocate(dtype::u8, {total}));
  for (int64_t next = 0; auto& one : all)
    one.encoded = dense_at(memory, std::exchange(next, next + *one.bytes), dtype::u8, {*one.bytes});
  if (total == 0)
    co_return {};
  const auto& about = held.to().about();
  program_builder builder{std::min(run.landing->slot_bytes, about.slot_bytes)};
  for (int64_t next = 0; auto [offset, size] : ranges)
    if (size > 0)
      builder.pack(0, {dtype::u8, {size}, {1}, offset},
                   dense_at(memory, std::exchange(next, next + size), dtype::u8, {size}));
  SHARDWIRE_CO_TRY(program, builder.finish());
  program_owner owner{about.id, about.where.transport};
  owner.pack = [&held](const chunk& content, uint32_t slot) {
    return held.ask(pack_deltas{0, slot, content.parts}).then([&held, slot](const packed& ring) {
      return slot_in(ring, held, slot);
    });
  };
  SHARDWIRE_CO_CHECK(execute(run, program, std::move(owner)));
  give_ring_back(held);
  co_return {};
}

/// Gives each share's answers about its needed pieces.
future<std::vector<offered_deltas>> ask_sources(subscriber_state& own, const agreement& leases,
                                                std::vector<const piece*> asked) {
  const auto& wanted = own.wanted.contents;
  std::vector<digest_part> parts;
  for (size_t i = 0; own.has_written && i < asked.size(); ++i)
    parts.push_back(own_part(wanted, own.live.memory(), *asked[i]));
  SHARDWIRE_CO_TRY(sums, start_digests(own.self.transfers(), parts));
  std::vector<offered_deltas> by_share(leases.plan().shares.size());
  for (size_t i = 0; i < asked.size(); ++i) {
    auto& one = by_share[asked[i]->share].emplace_back(offered_delta{asked[i]});
    if (own.has_written)
      one.made = {std::move(parts[i]), sums[i],
                  wanted.name_of(wanted.entries[asked[i]->read.target_entry])};
  }
  auto requests = requests_about(wanted, by_share.size(), asked);
  std::vector<future<void>> answers;
  for (size_t share = 0; share < by_share.size(); ++share) {
    if (by_share[share].empty())
      continue;
    ask_deltas request{0, std::move(requests[share].forms), std::move(requests[share].items)};
    for (size_t i = 0; own.has_written && i < request.items.size(); ++i)
      request.held.push_back(by_share[share][i].made.base);
    auto& held = *leases.lease_of(share);
    answers.push_back(blamed_on(held, "compared with the last",
                                ask_for_sizes(held, std::move(request), by_share[share])));
  }
  SHARDWIRE_CO_CHECK(all_or_cancel(answers));
  co_return by_share;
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
  for (const auto& one : *plan.delta_pieces)
    if (needed[buffer_of(wanted, one)] && has_deltas(plan.shares[one.share]))
      asked.push_back(&one);
  SHARDWIRE_CO_TRY(by_share, ask_sources(own, leases, std::move(asked)));
  auto relayed = own.has_written && own.options.relay && plan.meeting_point
                     ? cheaper_to_relay(own.wanted, by_share)
                     : buffer_mask(needed.size());
  std::vector<future<void>> reads;
  for (size_t share = 0; share < by_share.size(); ++share) {
    std::erase_if(by_share[share], [&](const offered_delta& one) {
      return !one.bytes || relayed[buffer_of(wanted, *one.of)];
    });
    if (auto* held = leases.lease_of(share); !by_share[share].empty())
      reads.push_back(blamed_on(*held, "read", read_deltas(run, *held, by_share[share])));
  }
  SHARDWIRE_CO_CHECK(all_or_cancel(reads));

  std::set<const piece*> with_delta;
  std::vector<view> encoded;
  for (auto& one : by_share | std::views::join) {
    with_delta.insert(one.of);
    result.patched[buffer_of(wanted, *one.of)] = true;
    result.patches.push_back(std::move(one.made));
    result.patched_pieces.push_back(*one.of);
    result.bytes += *one.bytes;
    encoded.push_back(std::move(one.encoded));
  }
  for (const auto& one : *plan.delta_pieces)
    if (result.patched[buffer_of(wanted, one)] && !with_delta.contains(&one))
      result.rest.push_back(one);
  SHARDWIRE_CO_CHECK(decode_in_background(own.self.transfers(), encoded, result.patches));
  co_return result;
}

} // namespace shardwire::sync
