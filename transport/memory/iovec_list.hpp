#pragma once

#include <sys/uio.h>

#include <array>
#include <cstddef>

namespace shardwire {

/// As many ranges as one system call takes. Neighbours are joined.
class iovec_list {
public:
  bool full() const { return size_ == parts_.size(); }
  size_t room() const { return parts_.size() - size_; }
  size_t size() const { return size_; }
  iovec* data() { return parts_.data(); }

  /// The list must not be full.
  void add(void* data, size_t length) {
    if (auto* last = size_ > 0 ? &parts_[size_ - 1] : nullptr;
        last != nullptr && static_cast<std::byte*>(last->iov_base) + last->iov_len == data)
      last->iov_len += length;
    else
      parts_[size_++] = {data, length};
  }

private:
  std::array<iovec, 1024> parts_; // Left unset: clearing it would cost more than a small copy.
  size_t size_ = 0;
};

} // namespace shardwire
