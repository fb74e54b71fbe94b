#include "shardwire/transport/page_probe.hpp"

#include <unistd.h>

#include <cstring>
#include <ranges>
#include <unordered_set>

#include "shardwire/transport/memory/page_identity.hpp"
#include "shardwire/transport/net/token.hpp"

namespace shardwire {
namespace {

constexpr uint32_t marker_bytes = sizeof(uint64_t);

/// All markers of a process start alike, since two reads may have one destination, and a marker
/// that the other has replaced does not show that bytes have arrived.
constexpr uint32_t common_marker_bytes = 5;

uint64_t make_marker() {
  static const auto common = random_id();
  auto marker = random_id();
  std::memcpy(&marker, &common, common_marker_bytes);
  return marker;
}

uintptr_t page_start(const std::byte* address) {
  static const auto page = static_cast<uintptr_t>(::getpagesize());
  return reinterpret_cast<uintptr_t>(address) & ~(page - 1);
}

bool needs_probe(const transfer_piece& piece, int64_t last_old_region) {
  return piece.home == nullptr &&
         std::ranges::any_of(piece.pinned->parts, [&](const pin::part& part) {
           return part.home->number <= last_old_region &&
                  check_pages(*part.home, part.range) != page_state::same;
         });
}

int64_t region_number_at(const pin& memory, const std::byte* address) {
  return std::ranges::partition_point(
             memory.parts, [&](const pin::part& part) { return part.range.end <= address; })
      ->home->number;
}

} // namespace

page_probe::page_probe(const std::vector<transfer_piece*>& pieces, int64_t last_old_region) {
  for (uint32_t i = 0; i < pieces.size(); ++i) {
    const auto& piece = *pieces[i];
    if (!needs_probe(piece, last_old_region))
      continue;
    if (marks_.empty())
      marker_ = make_marker();
    for (run_cursor cursor{piece.pattern, {0, piece.pattern.bytes()}}; !cursor.done();) {
      auto run = cursor.peek();
      auto* begin = piece.local.data() + run.target;
      mark_run({begin, begin + run.length}, i);
      cursor.advance(run.length);
    }
  }
}

void page_probe::mark_run(address_range run, uint32_t piece) {
  const auto page = static_cast<uintptr_t>(::getpagesize());
  while (!run.empty()) {
    auto start = page_start(run.begin);
    auto in_page = run.within({run.begin, reinterpret_cast<std::byte*>(start + page)});
    run.begin = in_page.end;
    if (!marks_.empty() && marks_.back().piece == piece && marks_.back().size == marker_bytes &&
        page_start(marks_.back().address) == start)
      continue;
    mark made{in_page.begin, 0, piece, std::min<uint32_t>(in_page.size(), marker_bytes)};
    std::memcpy(&made.covered, made.address, made.size);
    std::memcpy(made.address, &marker_, made.size);
    marks_.push_back(made);
  }
}

bool page_probe::is_intact(const mark& one) const {
  return std::memcmp(one.address, &marker_, one.size) == 0;
}

page_probe::findings page_probe::check(const std::vector<transfer_piece*>& pieces) const {
  auto survives = [this](const mark& one) {
    return std::memcmp(one.address, &marker_, std::min(one.size, common_marker_bytes)) == 0;
  };
  if (std::ranges::none_of(marks_, survives))
    return {};
  // A short marker can equal the bytes that arrived. Another in its page then shows that they did.
  std::unordered_set<uintptr_t> reached;
  for (const auto& one : marks_)
    if (!survives(one))
      reached.insert(page_start(one.address));
  findings found;
  std::vector<const mark*> left;
  for (const auto& one : marks_) {
    if (!survives(one) ||
        (one.size < common_marker_bytes && reached.contains(page_start(one.address))))
      continue;
    left.push_back(&one);
    if (found.pieces.empty() || found.pieces.back() != one.piece)
      found.pieces.push_back(one.piece);
    if (one.size == marker_bytes && is_intact(one))
      found.pages.push_back(
          {one.address, region_number_at(*pieces[one.piece]->pinned, one.address)});
  }
  for (const auto* one : std::views::reverse(left))
    if (is_intact(*one))
      std::memcpy(one->address, &one->covered, one->size);
  std::ranges::sort(found.pages, {}, &replaced_page::address);
  return found;
}

void page_probe::undo() const {
  for (const auto& one : std::views::reverse(marks_)) // A later mark may cover an earlier one.
    if (is_intact(one))
      std::memcpy(one.address, &one.covered, one.size);
}

} // namespace shardwire
