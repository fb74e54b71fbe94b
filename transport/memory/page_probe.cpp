#include "shardwire/transport/memory/page_probe.hpp"

#include <cstring>
#include <ranges>
#include <unordered_set>

#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/memory/page_identity.hpp"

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

/// No system has smaller ones, and a larger page merely gets several markers.
constexpr uintptr_t smallest_page = 4096;

uintptr_t page_start(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) / smallest_page * smallest_page;
}

/// An estimate, which is exact enough for long runs.
size_t pages_in(const std::vector<transfer_piece*>& pieces) {
  size_t pages = 0;
  for (const auto* piece : pieces)
    pages += piece->pattern.bytes() / smallest_page + 2;
  return pages;
}

/// Nearly all markers are whole, and a size that the compiler knows lets cache misses overlap.
void copy_marker(void* to, const void* from, uint32_t size) {
  size == marker_bytes ? std::memcpy(to, from, marker_bytes) : std::memcpy(to, from, size);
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
    if (marks_.empty()) {
      marker_ = make_marker();
      marks_.reserve(pages_in(pieces));
    }
    for (run_cursor cursor{piece.pattern, {0, piece.pattern.bytes()}}; !cursor.done();) {
      auto run = cursor.peek();
      auto* begin = piece.local.data() + run.target;
      mark_run({begin, begin + run.length}, i);
      cursor.advance(run.length);
    }
  }
}

void page_probe::mark_run(address_range run, uint32_t piece) {
  while (!run.empty()) {
    auto start = page_start(run.begin);
    auto in_page = run.within({run.begin, reinterpret_cast<std::byte*>(start + smallest_page)});
    run.begin = in_page.end;
    if (!marks_.empty() && marks_.back().piece == piece && marks_.back().size == marker_bytes &&
        page_start(marks_.back().address) == start)
      continue;
    mark made{in_page.begin, 0, piece, std::min<uint32_t>(in_page.size(), marker_bytes)};
    copy_marker(&made.covered, made.address, made.size);
    copy_marker(made.address, &marker_, made.size);
    marks_.push_back(made);
  }
}

bool page_probe::is_intact(const mark& one) const {
  return std::memcmp(one.address, &marker_, one.size) == 0;
}

page_probe::findings page_probe::check(const std::vector<transfer_piece*>& pieces) const {
  auto survives = [this](const mark& one) {
    return one.size >= common_marker_bytes
               ? std::memcmp(one.address, &marker_, common_marker_bytes) == 0
               : is_intact(one);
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
