#include "shardwire/transport/memory/segment_scan.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

expected<void> sort_and_check(std::vector<segment>& segments) {
  std::erase_if(segments, [](const segment& one) { return one.size == 0; });
  std::sort(segments.begin(), segments.end(),
            [](const segment& a, const segment& b) { return a.address < b.address; });
  uintptr_t end = 1;
  for (const auto& one : segments) {
    auto begin = reinterpret_cast<uintptr_t>(one.address);
    if (begin < end || __builtin_add_overflow(begin, one.size, &end))
      return fail(errc::invalid_argument, "its segment at {:#x} overlaps another, or is no address",
                  begin);
  }
  return {};
}

} // namespace

std::span<const segment> segment_scan::within(address_range range) const {
  auto first = std::partition_point(segments.begin(), segments.end(), [&](const segment& one) {
    return one.address + one.size <= range.begin;
  });
  auto last = std::partition_point(first, segments.end(),
                                   [&](const segment& one) { return one.address < range.end; });
  return {first, last};
}

bool segment_scan::covers(address_range range, device where) const {
  for (const auto& one : within(range)) {
    if (one.address > range.begin || one.device != where)
      return false;
    range.begin = one.address + one.size;
  }
  return range.begin >= range.end;
}

void scan_cache::use(std::shared_ptr<segment_scanner> scanner) {
  std::lock_guard lock{scanner_mutex_};
  scanner_.swap(scanner);
  ++scanner_number_;
}

bool scan_cache::has_scanner() const {
  std::lock_guard lock{scanner_mutex_};
  return scanner_ != nullptr;
}

std::shared_ptr<const segment_scan> scan_cache::look_at(std::span<const view> tensors) {
  std::unique_lock lock{scanner_mutex_};
  auto scanner = scanner_;
  auto number = scanner_number_;
  lock.unlock();
  if (!scanner || tensors.empty())
    return nullptr;
  expected<std::shared_ptr<const segment_scan>> result;
  try {
    result = ask(*scanner, number, tensors);
  } catch (const std::exception& problem) {
    result = fail(errc::io, "{}", problem.what());
  } catch (...) {
    result = fail(errc::io, "it threw");
  }
  if (!result)
    log_->warn_once(
        "scanner",
        fmt::format("the segment scanner failed, so tensors are registered one by one: {}",
                    result.error().cause));
  return result.value_or(nullptr);
}

expected<std::shared_ptr<const segment_scan>> scan_cache::ask(segment_scanner& scanner,
                                                              uint64_t number,
                                                              std::span<const view> tensors) {
  std::lock_guard lock{scanning_};
  auto releases = scanner.release_count();
  if (last_ && last_->scanner == number && releases && last_->releases == releases &&
      std::all_of(tensors.begin(), tensors.end(),
                  [&](const view& one) { return last_->covers(range_of(one), one.device); }))
    return last_;
  ++scans_;
  SHARDWIRE_TRY(segments, scanner.scan());
  SHARDWIRE_CHECK(sort_and_check(segments));
  return last_ =
             std::make_shared<segment_scan>(segment_scan{std::move(segments), releases, number});
}

} // namespace shardwire
