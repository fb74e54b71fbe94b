#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/net/peer.hpp"
#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

enum class access_rights : uint8_t { read_only, read_write };

/// A stretch of registered memory, in the terms of one back end.
struct extent {
  uint64_t base = 0;
  uint64_t length = 0;
  std::vector<uint64_t> keys; ///< One per rail.

  static void fields(auto& self, auto& visit) { visit(self.base, self.length, self.keys); }
};

/// How one back end reaches a buffer.
struct buffer_route {
  std::string transport;
  std::vector<extent> extents; ///< In order, and together as long as the buffer.
  extent guard;                ///< The word that holds the generation for as long as it lives.

  static void fields(auto& self, auto& visit) { visit(self.transport, self.extents, self.guard); }
};

/// Everything about a buffer that its handles share.
struct buffer_descriptor {
  peer_id owner;
  uint32_t id = 0;
  uint64_t generation = 0; ///< Never 0, and never used twice by one owner.
  access_rights rights = access_rights::read_only;
  shardwire::device device;
  int64_t size = 0;
  std::string name; ///< For error messages.
  std::vector<buffer_route> routes;

  bool is_on_gpu() const { return device.kind != device_kind::cpu && size > 0; }

  const buffer_route* route(std::string_view transport) const {
    for (const auto& one : routes)
      if (one.transport == transport)
        return &one;
    return nullptr;
  }

  static void fields(auto& self, auto& visit) {
    visit(self.owner, self.id, self.generation, self.rights, self.device.kind, self.device.index,
          self.size, self.name, self.routes);
  }
};

} // namespace shardwire
