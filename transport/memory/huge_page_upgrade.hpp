#pragma once

#include <span>

#include "shardwire/base/async/worker_pool.hpp"
#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// The whole huge pages that ordinary host tensors fill, alone or with their neighbours.
std::vector<byte_range> huge_pages_under(std::span<const view> tensors);

/// Has the kernel move tensors that are transferred again and again into huge pages. It pins every
/// page that it copies between processes, which for small pages takes as long as the copy.
///
/// Addresses and values stay as they are, and pages that a device has pinned stay in place. The
/// move costs a copy, so it starts only after a second use. It stops when this is destroyed.
class huge_page_upgrade {
public:
  void note_use(worker_pool& workers, std::span<const view> tensors);

private:
  std::shared_ptr<int64_t> uses_ = std::make_shared<int64_t>();
};

} // namespace shardwire
