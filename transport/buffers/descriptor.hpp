#pragma once

/// What a handle knows about its buffer. Most programs need only `access_rights`; the routes are
/// for authors of back ends. These are plain values.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/net/peer.hpp"
#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// What peers may do with a buffer. Rights guard against mistakes, and not against a hostile
/// process that has the token.
enum class access_rights : uint8_t {
  /// Peers may read it.
  read_only,
  /// Peers may read it, write it and apply atomics to it.
  read_write,
};

/// A contiguous range of registered memory, as one back end addresses it.
struct extent {
  /// The back end's address for the first byte.
  uint64_t base = 0;
  /// The size in bytes.
  uint64_t length = 0;
  /// The `registration::keys` of the memory. For RDMA there is one for each of the owner's ports.
  std::vector<uint64_t> keys;

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.base, self.length, self.keys); }
};

/// How one back end reaches a buffer.
struct buffer_route {
  /// The back end's name.
  std::string transport;
  /// The buffer's bytes in order, with one extent for each registration that it spans.
  std::vector<extent> extents;
  /// An aligned 64-bit word in the owner's memory, which holds the buffer's generation until the
  /// buffer is dropped.
  extent guard;

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.transport, self.extents, self.guard); }
};

/// Everything about a buffer that its handles share.
struct buffer_descriptor {
  /// The runtime that owns the buffer.
  peer_id owner;
  /// The buffer's number at its owner. It is used again after a drop.
  uint32_t id = 0;
  /// Tells this buffer from others that had its `id`. It is never 0, and one owner never uses it
  /// twice.
  uint64_t generation = 0;
  /// What peers may do.
  access_rights rights = access_rights::read_only;
  /// Where the memory is, as the owner numbers its devices.
  shardwire::device device;
  /// The bytes from the tensor's lowest address to the end of its highest element.
  int64_t size = 0;
  /// The name from `buffer_options`.
  std::string name;
  /// One route for each of the owner's back ends that registered the memory.
  std::vector<buffer_route> routes;

  /// Whether the buffer is in GPU memory and is not empty.
  bool is_on_gpu() const { return device.kind != device_kind::cpu && size > 0; }

  /// The route of the back end named `transport`, or null if there is none.
  const buffer_route* route(std::string_view transport) const {
    for (const auto& one : routes)
      if (one.transport == transport)
        return &one;
    return nullptr;
  }

  /// Internal.
  static void fields(auto& self, auto& visit) {
    visit(self.owner, self.id, self.generation, self.rights, self.device.kind, self.device.index,
          self.size, self.name, self.routes);
  }
};

} // namespace shardwire
