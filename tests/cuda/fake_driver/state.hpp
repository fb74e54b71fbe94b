#pragma once

// A test double of libcuda, with two GPUs. Its device addresses fault if the CPU touches them, its
// streams run late on threads, and what a real driver would leave undefined aborts the process.
//
// FAKE_CUDA lists what the machine has or lacks: no_dma_buf, peermem, no_ipc, no_peer_access,
// capturing, no_block_ids, no_imex (fabric handles cannot be imported), fabric (the tests' chunks
// allow fabric handles alone), and lingers (SIGTERM closes the sockets first, and ends the process
// only after its queued work).

#include <cuda.h>

#include <atomic>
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
constexpr unsigned fabric_handle_type = 8; ///< Toolkits before 12.3 have no name for it.

struct physical {
  shardwire::unique_fd file;
  size_t size = 0;
  int device = 0;
  unsigned long long handle_types = 0;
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
  std::string held_calls; ///< Calls whose names start with this wait, unless it is empty.
  std::condition_variable released;
  bool (*is_on_a_loop)() = nullptr;
  std::atomic<bool> is_dying = false;
  int64_t calls_until_failure = 0;
  int64_t events = 0;
  size_t memory_limit = 0; ///< Of what cuMemAlloc gives on each GPU. 0: none.
  unsigned long long last_id = 0;
};

machine& world();
bool has(const std::string& trait);
void require(bool condition, const char* rule);
void require_relaxed_thread();

/// Locks the machine for one call. Any call of a real driver may wait for the driver's own locks,
/// so this counts those that are made "on_a_loop" of Shardwire's and "under_the_gil".
struct entered : std::unique_lock<std::mutex> {
  explicit entered(const char* name = __builtin_FUNCTION());

  /// Counts a call that can fail, and says whether this one must.
  bool refuses() const;
  CUctx_st* context() const;

  /// Those of the current context's GPU, as freeing and loading do on a real one.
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

/// These two are for work that runs in a stream, and lock the machine themselves.
std::byte* reach_now(CUdeviceptr address, size_t size, const CUctx_st* from);
void count_if_on_the_bus(CUdeviceptr source, CUdeviceptr target, int64_t bytes);

/// What a launch does when its turn comes.
std::function<void()> launch_of(const std::string& kernel, const void* argument, int64_t blocks,
                                int32_t threads, const CUctx_st* from);

} // namespace fake_cuda
