#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "shardwire/base/error.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

/// One memfd, mapped into this process.
class shareable_segment {
public:
  static expected<std::shared_ptr<shareable_segment>> create(size_t size);

  /// The live segment that holds this whole range, if any.
  static std::shared_ptr<shareable_segment> find(const std::byte* begin, size_t size);

  /// For a range that is about to be filled: gives it huge pages, which are several times cheaper
  /// to fill, to map and to free.
  static void prepare(const std::byte* begin, size_t size);

  shareable_segment(unique_fd file, std::byte* base, size_t size);
  shareable_segment(const shareable_segment&) = delete;
  shareable_segment& operator=(const shareable_segment&) = delete;
  ~shareable_segment();

  /// Never 0, and never used twice in one process.
  uint64_t id() const { return id_; }
  int fd() const { return file_.get(); }
  std::byte* base() const { return base_; }
  size_t size() const { return size_; }

  /// Runs just before the memory is unmapped, on whichever thread frees it.
  void on_release(std::function<void()> callback);

private:
  uint64_t id_;
  unique_fd file_;
  std::byte* base_;
  size_t size_;
  std::mutex mutex_;
  std::vector<bool> is_prepared_; ///< For each huge page.
  std::vector<std::function<void()>> on_release_;
};

} // namespace shardwire
