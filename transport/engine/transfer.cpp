#include "shardwire/transport/engine/transfer.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/shm/peer_memory.hpp"
#include "shardwire/transport/shm/shm_channel.hpp"

namespace shardwire {

transfer::transfer(direction way, std::vector<transfer_piece*> parts, std::atomic<int64_t>& total,
                   handler ended)
    : way(way), pieces(std::move(parts)), total_(total), ended_(std::move(ended)) {
  for (const auto* piece : pieces)
    size += piece->pattern.bytes();
}

bool is_mappable(const buffer_descriptor& buffer) {
  const auto* route = buffer.route(shm_name);
  return !buffer.is_on_gpu() && route != nullptr && data_segment_of(*route) != ordinary_memory_key;
}

std::vector<const buffer_descriptor*> buffers_of(const std::vector<transfer_piece*>& pieces) {
  std::vector<const buffer_descriptor*> result;
  result.reserve(pieces.size());
  for (const auto* piece : pieces)
    result.push_back(&piece->buffer());
  auto key = [](const buffer_descriptor* one) { return std::pair{one->id, one->generation}; };
  std::sort(result.begin(), result.end(), [&](auto* a, auto* b) { return key(a) < key(b); });
  auto same = [&](auto* a, auto* b) { return key(a) == key(b); };
  result.erase(std::unique(result.begin(), result.end(), same), result.end());
  return result;
}

void transfer::count(int64_t bytes, int64_t requests) {
  bytes_ += bytes;
  requests_ += requests;
  total_ += bytes;
  if (progress)
    *progress += bytes;
}

void transfer::end(const expected<void>& outcome, next_step next) {
  held.clear();
  if (ended_)
    std::exchange(ended_, {})(outcome, next);
}

unexpected stale(const buffer_descriptor& buffer) {
  return fail_tensor(errc::stale_handle, buffer.name,
                     "the buffer has been dropped; get a new handle from its owner");
}

unexpected refused(errc verdict, const buffer_descriptor& buffer) {
  if (verdict == errc::stale_handle)
    return stale(buffer);
  if (verdict == errc::io)
    return fail_tensor(verdict, buffer.name, "its owner's GPU failed; check `nvidia-smi` there");
  if (verdict == errc::unknown_outcome)
    return fail_tensor(verdict, buffer.name,
                       "the buffer was dropped, or its GPU failed, during the atomic, which may "
                       "have been applied; only the owner can still read the word");
  return fail_tensor(errc::access, buffer.name,
                     "the owner refused the access, which is outside the buffer or is a write to a "
                     "read-only one; use the handle as its owner gave it");
}

unexpected aborted() {
  return fail(errc::cancelled, "the transfer was abandoned");
}

} // namespace shardwire
