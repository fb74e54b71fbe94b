#pragma once

#include <vector>

#include "shardwire/tensor/plan/weight_catalog.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

/// One set of memory for the buffers of a catalog.
struct buffer_set {
  uint64_t id = 0;
  std::vector<view> views;
  std::vector<buffer> exposed;
  /// Whether a NIC holds pages of it that can be freed in place, or peers can import such pages.
  bool is_held_by_pages = false;
  /// Done once no registration, transfer or peer holds the exposed memory any more.
  future<void> released = future<void>::of({});
  /// Those that it lies in. Another segment may come to have the address of one that has ended.
  std::vector<std::weak_ptr<shareable_segment>> segments;
  std::vector<std::string> names; ///< Of the views, for errors. They may be blank.

  /// Whether to drop it before its owner may free the memory, and to expose the views anew later.
  /// Nothing could prove that ordinary host memory still has the pages that a NIC holds. The driver
  /// could for GPU memory, but a registration or an import would keep that from being freed.
  bool may_go_stale() const { return is_held_by_pages; }

  /// A geometry that counts from a buffer's first element, as a view.
  view part(uint32_t buffer, geometry within) const {
    return {views[buffer].data(), std::move(within), views[buffer].owner, views[buffer].device};
  }
};

using buffer_set_ptr = std::shared_ptr<const buffer_set>;

/// Has the registration actor open the views to peers. `named` gives their names, if it is set.
/// Peers reach the pages that are mapped now, whatever older sets or buffers still hold.
future<buffer_set_ptr> expose_buffer_set(engine& transfers, std::vector<view> views,
                                         const weight_catalog* named = nullptr);

/// Opens the tensors to this engine alone. Nothing is registered with another back end, so no page
/// is pinned or touched, and peers get their bytes through rings.
expected<buffer_set_ptr> expose_locally(engine& transfers, const weight_catalog& tensors);

/// Makes the set's handles stale at once, even if copies of the pointer remain. Done when
/// peers have closed their imports of GPU memory, so that its owner can free that. It never fails,
/// and waits no longer than `max_hold` or `frozen_after` for a frozen peer.
future<void> close_buffer_set(engine& transfers, const buffer_set_ptr& ended);

/// What `has_same_pages` takes ordinary host memory that a NIC holds to be.
enum class host_pages : uint8_t { doubted, probed_by_reads };

/// Whether peers still reach the pages that are mapped at the set's addresses. It is done at once
/// unless it has to ask a GPU's driver.
future<bool> has_same_pages(engine& transfers, const buffer_set_ptr& kept,
                            host_pages rule = host_pages::doubted);

/// GPU memory counts too, since kernels gather its rows.
bool is_all_shareable(const std::vector<view>& views);

} // namespace shardwire
