#pragma once

// CUDA IPC: one process's device memory, mapped in another. The slow calls run in the background.

#include "shardwire/transport/cuda/memory.hpp"

namespace shardwire::cuda {

/// One allocation, on its way to another process.
struct exported {
  uint64_t address = 0; ///< In the owner.
  int64_t size = 0;
  std::string classic_handle; ///< For `cuMemAlloc`'s memory. Mapped memory has one of the next two.
  std::string fabric_handle;
  std::shared_ptr<unique_fd> file;

  static void fields(auto& self, auto& visit) {
    visit(self.address, self.size, self.classic_handle, self.fabric_handle);
  }
};

/// The allocations under a range, in order, or the first 32 of them, since each may take a
/// descriptor. The memory must live until this is done.
future<std::vector<exported>> export_allocations(address_range range);

/// Neighbouring allocations of a peer, side by side in this process. Take one step at a time.
class imported {
public:
  virtual ~imported() = default;

  /// It closes in the background, and only then lets go of `until_closed`.
  static std::shared_ptr<imported> begin(context into);

  virtual future<void> add(std::vector<exported> next) = 0;

  /// Gives the address of the first allocation.
  virtual future<std::byte*> map() = 0;

  std::vector<std::shared_ptr<const void>> until_closed;
};

} // namespace shardwire::cuda
