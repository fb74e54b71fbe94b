#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardwire {

inline constexpr uint32_t no_tensor = UINT32_MAX;

/// Numbers names in the order of their first appearance. They must outlive it.
///
/// It tells names apart by 128-bit hashes in flat arrays, since following pointers to nodes and
/// strings takes many times as long for each name once a model outgrows the caches.
class name_table {
public:
  explicit name_table(size_t most_names);

  std::vector<uint32_t> add(std::span<const std::string> names);

  /// Gives `no_tensor` for a name that was never added.
  std::vector<uint32_t> find(std::span<const std::string> names) const;

  const std::vector<std::string_view>& names() const { return names_; }

private:
  using hash = std::pair<uint64_t, uint64_t>;

  /// Calls `use(name, hash, slot)`, with the name's own slot or the free one that it would take.
  void look_up(std::span<const std::string> names, auto use) const;

  std::vector<std::string_view> names_;
  std::vector<hash> hashes_;
  std::vector<uint32_t> slots_;
};

} // namespace shardwire
