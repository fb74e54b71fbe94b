#pragma once

#include <list>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "shardwire/transport/memory/span_index.hpp"

namespace shardwire {

/// Every region of an engine: who uses it, what it costs its device, and which has been idle
/// longest. Not thread-safe.
class region_pool {
public:
  /// Regions that have been let go. Destroying the list deregisters them, so do it unlocked.
  using released = std::vector<std::shared_ptr<const region>>;

  /// `index` is where its spans are, if it has any. Only a `reusable` region stays when idle.
  void add(std::shared_ptr<const region> made, span_index* index, bool reusable);

  void use(const region& one);
  void stop_using(const region& one, released& gone);

  /// It goes as soon as it is idle.
  void retire(const region& one, released& gone);

  /// As `retire`, for a region whose index is about to go.
  void detach(const region& one, released& gone);

  /// As `retire`, and it serves no further tensor meanwhile.
  void forget(const region& one, released& gone);

  bool is_in_use(const region& one) const;
  released idle_regions() const;

  /// Lets go of a device's idle regions, oldest first, until it has freed `bytes`. Gives how many.
  int64_t evict(std::optional<device> where, int64_t bytes, released& gone);

  int64_t bytes_on(device where) const;
  int64_t bytes() const;
  int64_t idle_bytes() const;

  void for_each(const auto& visit) const {
    for (const auto& [key, one] : entries_)
      visit(*key, one.users);
  }

private:
  struct entry {
    std::shared_ptr<const region> memory;
    span_index* index = nullptr;
    bool reusable = false;
    int64_t users = 0;
    std::optional<std::list<const region*>::iterator> idle_position;
  };

  using device_key = std::pair<device_kind, int32_t>;

  static device_key key_of(device where) { return {where.kind, where.index}; }
  void remove(const region& one, released& gone);

  std::unordered_map<const region*, entry> entries_;
  std::list<const region*> idle_;
  std::map<device_key, int64_t> bytes_;
};

} // namespace shardwire
