#pragma once

// A test double of libcuda, with two GPUs. Its device addresses fault if the CPU touches them, its
// streams run late on threads, and what a real driver would leave undefined aborts the process.
//
// FAKE_CUDA lists what the machine has or lacks: no_dma_buf, peermem, no_ipc, no_peer_access,
// capturing, no_block_ids.

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "shardwire/base/system/unique_fd.hpp"

struct CUstream_st;

struct CUctx_st {
  int device = 0;
  unsigned long long id = 0;
  CUstream_st* default_stream = nullptr;
};

struct CUstream_st {
  CUctx_st* home = nullptr;
  bool is_blocking = false;
  std::deque<std::function<void()>> queue;
  uint64_t queued = 0;
  uint64_t finished = 0;
  std::condition_variable changed;
};

namespace fake_cuda {

constexpr int device_count = 2;
constexpr size_t page = 4096;
constexpr size_t granule = 2 << 20;

struct physical {
  shardwire::unique_fd file;
  size_t size = 0;
  int device = 0;
  bool is_exportable = false;
  int references = 1; ///< Of its handle.
  unsigned long long block_id = 0;
};

struct mapping {
  enum class kind : uint8_t { allocated, opened, mapped, pinned };

  kind what = kind::allocated;
  size_t size = 0;
  std::shared_ptr<physical> pages;
  CUctx_st* home = nullptr;
  unsigned long long id = 0;
  int opens = 1;
  std::set<int> devices; ///< Those that may reach mapped memory.
  std::byte* host = nullptr;
};

struct machine {
  std::mutex mutex;
  std::map<CUdeviceptr, mapping> mappings;
  std::map<CUdeviceptr, size_t> reserved;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<physical>> handles;
  std::vector<CUstream_st*> streams;
  std::map<std::string, int64_t> calls;
  int64_t calls_until_failure = 0;
  int64_t events = 0;
  size_t memory_limit = 0; ///< Of what cuMemAlloc gives on each GPU. 0: none.
  unsigned long long last_id = 0;
};

machine& world();
bool has(const std::string& trait);
void require(bool condition, const char* rule);
void require_relaxed_thread();

/// Locks the machine for one call.
struct entered : std::unique_lock<std::mutex> {
  explicit entered(const char* name = __builtin_FUNCTION());

  /// Counts a call that can fail, and says whether this one must.
  bool refuses() const;
  CUctx_st* context() const;

  /// As freeing and loading do on a real GPU.
  void await_every_stream();
};

using mapping_entry = std::pair<const CUdeviceptr, mapping>;

/// The rest is for a locked machine.
mapping_entry* mapping_at(CUdeviceptr address);
CUdeviceptr reserve(size_t size, size_t alignment);
void place(CUdeviceptr address, mapping made);
void remove(CUdeviceptr address);

/// The real bytes of a range that a context may reach.
std::byte* reach(CUdeviceptr address, size_t size, const CUctx_st* from);

CUstream_st* make_stream(CUctx_st* home, bool is_blocking);

} // namespace fake_cuda
