#include "shardwire/net/sockets/message_ring.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>

#include <fmt/format.h>

#include "shardwire/base/system/forks.hpp"
#include "shardwire/base/system/memory_file.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire {

struct message_ring::memory {
  static constexpr size_t cache_line = 64;

  struct alignas(cache_line) slot {
    std::atomic<uint64_t> number; ///< Counts from 1, and is written last.
    uint64_t sent_on_socket;
    uint32_t type;
    uint32_t size;
    std::array<char, 1000> payload;
  };

  alignas(cache_line) std::atomic<bool> is_polled;
  alignas(cache_line) std::atomic<uint64_t> read;
  std::array<slot, 15> slots; ///< The whole fits four pages.
};

namespace {

std::string ring_file_name(uint64_t name) {
  return fmt::format("message-ring-{:016x}", name);
}

} // namespace

message_ring::message_ring(memory* mapped) : shared_(mapped), fork_depth_(fork_depth()) {}

message_ring::~message_ring() {
  ::munmap(shared_, sizeof(memory));
}

std::unique_ptr<message_ring> message_ring::map(int file) {
  void* base = ::mmap(nullptr, sizeof(memory), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return std::unique_ptr<message_ring>{
      base == MAP_FAILED ? nullptr : new message_ring{static_cast<memory*>(base)}};
}

std::unique_ptr<message_ring> message_ring::create() {
  auto name = random_id();
  auto file = sealed_memory_file(ring_file_name(name), sizeof(memory));
  auto ring = file ? map(file.get()) : nullptr;
  if (ring) {
    ring->file_ = std::move(file);
    ring->name_ = name;
  }
  return ring;
}

std::unique_ptr<message_ring> message_ring::open(const address& where) {
  // In another pid namespace the numbers may mean any file. `O_PATH` pins it without opening it,
  // until its random name has shown what it is.
  unique_fd found{::open(fmt::format("/proc/{}/fd/{}", where.process, where.descriptor).c_str(),
                         O_PATH | O_CLOEXEC)};
  auto path = fmt::format("/proc/self/fd/{}", found.get());
  if (std::error_code problem; std::filesystem::read_symlink(path, problem) !=
                               fmt::format("/memfd:{} (deleted)", ring_file_name(where.name)))
    return nullptr;
  if (struct stat facts{}; ::fstat(found.get(), &facts) != 0 || facts.st_uid != ::geteuid())
    return nullptr; // Even root maps nothing of another user's.
  return map(unique_fd{::open(path.c_str(), O_RDWR | O_CLOEXEC)}.get());
}

message_ring::address message_ring::where() const {
  return {::getpid(), file_.get(), name_};
}

// This flag and the slots' numbers are sequentially consistent. So when the reader stops polling
// just as the writer writes, at least one of them sees what the other did.
void message_ring::set_polled(bool is_polled) {
  shared_->is_polled = is_polled;
}

bool message_ring::is_polled() const {
  return shared_->is_polled;
}

std::optional<message_ring::message> message_ring::read(uint64_t received_on_socket) {
  const auto& next = shared_->slots[count_ % shared_->slots.size()];
  if (next.number != count_ + 1 || next.sent_on_socket > received_on_socket)
    return std::nullopt;
  message taken{next.type, {next.payload.data(), std::min<size_t>(next.size, next.payload.size())}};
  shared_->read.store(++count_, std::memory_order_release);
  return taken;
}

bool message_ring::write(uint64_t sent_on_socket, uint32_t type, std::string_view payload) {
  auto& next = shared_->slots[count_ % shared_->slots.size()];
  auto is_full = [this] { return count_ - known_read_ >= shared_->slots.size(); };
  if (is_full())
    known_read_ = shared_->read.load(std::memory_order_acquire);
  // A forked child shares the memory, but not the count.
  if (payload.size() > next.payload.size() || is_full() || !is_polled() ||
      fork_depth() != fork_depth_)
    return false;
  next.sent_on_socket = sent_on_socket;
  next.type = type;
  next.size = payload.size();
  std::ranges::copy(payload, next.payload.begin());
  next.number = ++count_;
  return true;
}

} // namespace shardwire
