#include "shardwire/transport/shm/shareable_segment.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/forks.hpp"
#include "shardwire/base/system/memory_file.hpp"
#include "shardwire/transport/shm/huge_pages.hpp"

namespace shardwire {
namespace {

struct directory {
  struct entry {
    std::weak_ptr<shareable_segment> segment;
    int file = -1; ///< These two are for a forked child, which must not touch the segment.
    size_t size = 0;
  };

  std::mutex mutex;
  std::map<std::byte*, entry, std::less<>> by_base;
  std::atomic<uint64_t> last_id = 0;
};

directory& all_segments() {
  return of_this_process<directory>();
}

thread_local directory* forking_directory = nullptr;

/// A child's writes must not reach its parent, whose peers may be reading that memory.
void make_segments_private() {
  for (const auto& [base, one] : forking_directory->by_base)
    if (::mmap(base, one.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
               one.file, 0) == MAP_FAILED) // Strict overcommit may refuse it; then a write faults.
      static_cast<void>(::mmap(base, one.size, PROT_READ, MAP_SHARED | MAP_FIXED, one.file, 0));
}

void keep_segments_from_children() {
  fork_depth(); // Its handlers come first, since ours calls it.
  [[maybe_unused]] static const int once =
      ::pthread_atfork([] { (forking_directory = &all_segments())->mutex.lock(); },
                       [] { forking_directory->mutex.unlock(); }, make_segments_private);
}

} // namespace

expected<std::shared_ptr<shareable_segment>> shareable_segment::create(size_t size) {
  auto file = sealed_memory_file("shardwire", size);
  if (!file && errno == EFBIG)
    return fail(errc::limit, "{} bytes of shareable memory exceed `ulimit -f`; raise it", size);
  void* base = file ? map_for_huge_pages(file.get(), size, PROT_READ | PROT_WRITE) : MAP_FAILED;
  if (base == MAP_FAILED)
    return fail(
        errc::limit,
        "cannot allocate {} bytes of shareable memory: {}; check `ulimit -n` and `ulimit -v`", size,
        errno_text(errno));
  auto segment =
      std::make_shared<shareable_segment>(std::move(file), static_cast<std::byte*>(base), size);
  keep_segments_from_children();
  std::lock_guard lock{all_segments().mutex};
  all_segments().by_base[segment->base()] = {segment, segment->fd(), size};
  return segment;
}

std::shared_ptr<shareable_segment> shareable_segment::find(const std::byte* begin, size_t size) {
  std::shared_ptr<shareable_segment> segment;
  {
    auto& all = all_segments();
    std::lock_guard lock{all.mutex};
    if (auto after = all.by_base.upper_bound(begin); after != all.by_base.begin())
      segment = std::prev(after)->second.segment.lock();
  }
  return segment && begin + size <= segment->base() + segment->size() ? segment : nullptr;
}

shareable_segment::shareable_segment(unique_fd file, std::byte* base, size_t size)
    : id_(++all_segments().last_id), file_(std::move(file)), base_(base), size_(size) {}

shareable_segment::~shareable_segment() {
  {
    std::lock_guard lock{all_segments().mutex};
    all_segments().by_base.erase(base_);
  }
  for (const auto& callback : on_release_)
    callback();
  ::munmap(base_, size_);
}

void shareable_segment::prepare(const std::byte* begin, size_t size) {
  auto segment = find(begin, size);
  if (!segment)
    return;
  std::lock_guard lock{segment->mutex_};
  auto& is_done = segment->is_prepared_;
  is_done.resize(segment->size_ / huge_page);
  size_t offset = begin - segment->base_;
  auto end = std::min((offset + size + huge_page - 1) / huge_page, is_done.size());
  for (auto first = offset / huge_page; first < end; ++first) {
    auto last = first;
    while (last < end && !is_done[last])
      is_done[last++] = true;
    if (last > first)
      use_huge_pages(segment->base_ + first * huge_page, (last - first) * huge_page);
    first = last;
  }
}

void shareable_segment::on_release(std::function<void()> callback) {
  std::lock_guard lock{mutex_};
  on_release_.push_back(std::move(callback));
}

} // namespace shardwire
