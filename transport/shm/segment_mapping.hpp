#pragma once

#include <sys/mman.h>
#include <sys/stat.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/transport/engine/batch.hpp"
#include "shardwire/transport/shm/huge_pages.hpp"

namespace shardwire {

/// A peer's segment in this process. It is read-only until the first write needs more.
class segment_mapping {
public:
  static expected<std::shared_ptr<segment_mapping>> of(const unique_fd& file) {
    struct stat status {};
    void* base = MAP_FAILED;
    if (::fstat(file.get(), &status) == 0)
      base = map_for_huge_pages(file.get(), status.st_size, PROT_READ);
    if (base == MAP_FAILED)
      return fail(errc::limit, "cannot map its memory: {}; raise `ulimit -n` and `ulimit -v`",
                  errno_text(file ? errno : EMFILE));
    return std::make_shared<segment_mapping>(static_cast<std::byte*>(base), status.st_size);
  }

  segment_mapping(std::byte* base, size_t size) : base_(base), size_(size) {}
  segment_mapping(const segment_mapping&) = delete;
  segment_mapping& operator=(const segment_mapping&) = delete;
  ~segment_mapping() { ::munmap(base_, size_); }

  /// Null if the range is not inside, or cannot be written.
  std::byte* locate(uint64_t offset, uint64_t length, direction way) {
    if (way == direction::write && !writable_)
      writable_ = ::mprotect(base_, size_, PROT_READ | PROT_WRITE) == 0;
    bool allowed =
        offset <= size_ && length <= size_ - offset && (way == direction::read || writable_);
    return allowed ? base_ + offset : nullptr;
  }

private:
  std::byte* base_;
  size_t size_;
  bool writable_ = false;
};

} // namespace shardwire
