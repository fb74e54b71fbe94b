#pragma once

#include <sys/mman.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "shardwire/transport/memory/scanner.hpp"

namespace shardwire::test {

/// What a scanner can say beyond addresses. PyTorch's snapshot alone has neither.
struct scanner_talents {
  bool names_backing = true;
  bool counts_releases = false;
  bool expandable = true;
};

/// Reserved address space, mapped chunk by chunk, like PyTorch's expandable segments. It is its own
/// scanner, with one segment for each mapped run.
class growing_allocator : public segment_scanner,
                          public std::enable_shared_from_this<growing_allocator> {
public:
  static constexpr int64_t chunk = 64 << 10;
  static constexpr int chunks = 32;

  explicit growing_allocator(scanner_talents talents = {}) : talents_(talents) {}
  ~growing_allocator() override { ::munmap(base_, chunks * chunk); }

  /// Gives these chunks fresh pages, each of which starts with a number that no other has.
  void map(int first, int count = 1) {
    std::lock_guard lock{mutex_};
    for (int i = first; i < first + count; ++i) {
      replace(i, 1, PROT_READ | PROT_WRITE);
      slots_[i].serial = ++last_serial_;
      for (int64_t page = 0; page < chunk; page += 4096)
        *reinterpret_cast<uint64_t*>(base_ + i * chunk + page) = last_serial_;
      name_run(i);
    }
  }

  /// `meanwhile` stands for another thread, between unmapping and counting.
  void unmap(
      int first, int count = 1, const std::function<void()>& meanwhile = [] {}) {
    std::unique_lock lock{mutex_};
    replace(first, count, PROT_NONE);
    for (int i = first; i < first + count; ++i)
      slots_[i].serial = 0;
    lock.unlock();
    meanwhile();
    ++releases_;
  }

  bool is_mapped(int64_t index) const { return slots_[index].serial != 0; }
  bool is_in_use(int index) const { return slots_[index].tensors > 0; }
  uint64_t serial_at(const std::byte* address) const {
    return slots_[(address - base_) / chunk].serial;
  }

  view tensor(int64_t offset, int64_t size) {
    auto count = [self = shared_from_this(), offset, size](int step) {
      for (auto i = offset / chunk; i <= (offset + size - 1) / chunk; ++i)
        self->slots_[i].tensors += step;
    };
    count(1);
    return view::dense(base_ + offset, dtype::u8, {size}, {base_, [count](void*) { count(-1); }});
  }

  expected<std::vector<segment>> scan() override {
    std::lock_guard lock{mutex_};
    std::vector<segment> runs;
    for (int i = 0; i < chunks; ++i) {
      if (!is_mapped(i))
        continue;
      if (i == 0 || !is_mapped(i - 1))
        runs.push_back({base_ + i * chunk,
                        0,
                        {},
                        talents_.expandable,
                        talents_.names_backing ? slots_[i].backing : 0,
                        chunk});
      runs.back().size += chunk;
    }
    return runs;
  }

  std::optional<uint64_t> release_count() override {
    return talents_.counts_releases ? std::optional{releases_.load()} : std::nullopt;
  }

private:
  void replace(int first, int count, int protection) {
    if (::mmap(base_ + first * chunk, count * chunk, protection,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
      throw std::bad_alloc{};
  }

  /// A run keeps its name as it grows into new addresses. A refill or a merge gets a new one.
  void name_run(int added) {
    int first = added;
    int last = added;
    while (first > 0 && is_mapped(first - 1))
      --first;
    while (last + 1 < chunks && is_mapped(last + 1))
      ++last;
    bool grows = first < added && last == added && slots_[added].backing == 0;
    auto name = grows ? slots_[first].backing : last_serial_;
    for (int i = first; i <= last; ++i)
      slots_[i].backing = name;
  }

  struct slot {
    uint64_t serial = 0; ///< 0 while unmapped.
    uint64_t backing = 0;
    std::atomic<int> tensors = 0;
  };

  scanner_talents talents_;
  std::byte* base_ = static_cast<std::byte*>(::mmap(
      nullptr, chunks* chunk, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::mutex mutex_;
  std::vector<slot> slots_ = std::vector<slot>(chunks);
  uint64_t last_serial_ = 0;
  std::atomic<uint64_t> releases_ = 0;
};

} // namespace shardwire::test
