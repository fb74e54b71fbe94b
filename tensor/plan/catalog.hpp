#pragma once

// A manifest in the compact form that is sent between processes, and on which subscribers plan. A
// model repeats a few shapes thousands of times, so what its bindings have in common is stated
// once. Tensors that the same sources hold in the same forms share their geometry, and each further
// one costs only a few integers.

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "shardwire/tensor/core/box.hpp"

namespace shardwire {

/// What a holder says about other holders of the same name. The numbers are on the wire.
enum class claim : uint8_t {
  shard,   ///< The box is stated, so an equal box elsewhere is a replica.
  whole,   ///< A plain tensor, which may in truth be a shard that nobody described.
  replica, ///< A plain tensor that is known to be the same everywhere.
  partial, ///< Not yet reduced.
};

struct binding_form {
  dims global_shape;
  box region;
  geometry memory; ///< Its offset is 0.
  claim kind = claim::shard;
  /// Whether the memory is a narrowed copy that may fill only destinations which would have rounded
  /// the original to the same values.
  bool is_narrowed = false;

  /// The memory of a box inside `region`, counted from the region's first element.
  geometry memory_of(const box& part) const;

  bool operator==(const binding_form&) const = default;
};

struct catalog_entry {
  uint32_t name = 0;
  uint32_t form = 0;
  uint32_t buffer = 0;
  int64_t offset = 0; ///< Of the first element within the buffer, in elements.

  bool operator==(const catalog_entry&) const = default;
};

struct catalog {
  using name_list = std::vector<std::string>;

  /// Ranks with equal names share one list. A name with an empty shard has no entry.
  std::shared_ptr<const name_list> names = std::make_shared<name_list>();
  std::vector<binding_form> forms;
  std::vector<catalog_entry> entries; ///< Sorted by name.
  /// From a name to the first name that has the very same memory.
  std::map<uint32_t, uint32_t> ties;
  /// Names whose whole tensor has no elements. They do not travel.
  std::vector<uint32_t> empty_names;

  const std::string& name_of(const catalog_entry& entry) const { return (*names)[entry.name]; }

  /// Whether every index is in range, as those from another process must be shown to be.
  bool is_well_formed() const;

  bool operator==(const catalog& other) const;
};

/// Makes a catalog in which each name and each form is stored once.
class catalog_builder {
public:
  uint32_t add_name(const std::string& name);

  /// `form.memory` may have any offset.
  void add(uint32_t name, binding_form form, uint32_t buffer);

  catalog finish();

private:
  catalog::name_list names_;
  std::unordered_map<std::string, uint32_t> name_numbers_;
  std::map<dims, uint32_t> form_numbers_;
  catalog result_;
};

} // namespace shardwire
