#include "shardwire/services/store/blob_store.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_digest.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::storage {
namespace {

constexpr int64_t usual_segment = 64 << 20;

} // namespace

blob_store::blob_store(mailbox& box, switchboard& lines, int64_t limit)
    : capacity(limit), box_(box), lines_(lines), pool_(std::min(limit, usual_segment), limit) {}

expected<view> blob_store::allocate(int64_t bytes) {
  SHARDWIRE_TRY(memory, pool_.take(bytes));
  *used_ += bytes;
  auto* data = memory.get();
  auto release = [memory = std::move(memory), used = used_, bytes,
                  wake = box_.waker()](void*) mutable {
    memory.reset();
    *used -= bytes;
    wake();
  };
  return view::dense(data, dtype::u8, {bytes}, {data, std::move(release)});
}

expected<reserve::reply> blob_store::grant(const reserve& asked) {
  SHARDWIRE_TRY(memory, allocate(asked.bytes));
  SHARDWIRE_TRY(writable, box_.transfers().expose(memory, {access_rights::read_write}));
  SHARDWIRE_TRY(readable, box_.transfers().expose(memory));
  blobs_[asked.id] = {asked.home.id, asked.bytes, memory, writable, readable};
  live_ += asked.bytes;
  if (watched_.insert(asked.home.id).second)
    watch(asked.home);
  return reserve::reply{writable.handle().to_bytes(), readable.handle().to_bytes()};
}

bool blob_store::decide(const claim& one) {
  auto bytes = one.asked.bytes;
  if (bytes < 0 || bytes > capacity - live_) {
    lines_.refuse(one.from,
                  make_failure(errc::limit,
                               "it is full: {} more bytes do not fit, with {} of {} in use; delete "
                               "keys or raise the capacity, which must hold both values while one "
                               "is overwritten, and shards that wait for other writers",
                               bytes, live_, capacity));
    return true;
  }
  if (bytes > capacity - used()) {
    // Readers of replaced values then start again on the new ones.
    if (box_.is_due(one.since + box_.transfers().core().options.max_hold))
      drop_if(std::mem_fn(&kept_blob::is_retired));
    return false;
  }
  auto granted = grant(one.asked);
  granted ? lines_.answer(one.from, *granted) : lines_.refuse(one.from, granted.error());
  return true;
}

void blob_store::handle(const switchboard::caller& from, const reserve& asked) {
  if (claim one{from, asked, now()}; !decide(one))
    claims_.push_back(std::move(one));
}

void blob_store::handle(const switchboard::caller&, const seal& asked) {
  if (auto found = blobs_.find(asked.id); found != blobs_.end())
    found->second.writable = {};
}

void blob_store::handle(const switchboard::caller&, const retire& asked) {
  if (auto found = blobs_.find(asked.id); found != blobs_.end())
    live_ -= std::exchange(found->second.is_retired, true) ? 0 : found->second.bytes;
}

void blob_store::handle(const switchboard::caller& from, const free_blob& asked) {
  handle(from, retire{asked.id});
  blobs_.erase(asked.id);
  claims_.remove_if([&](const claim& one) {
    if (one.asked.id == asked.id)
      lines_.refuse(one.from, {errc::cancelled, "the put has ended"});
    return one.asked.id == asked.id;
  });
  lines_.answer(from, nothing{});
}

void blob_store::handle(const switchboard::caller& from, const digest_boxes& asked) {
  auto found = blobs_.find(asked.blob);
  if (found == blobs_.end())
    return lines_.refuse(from, {errc::stale_handle, "a writer's shards have gone"});
  auto parts = std::make_shared<std::vector<digest_part>>();
  for (const auto& [memory, global_shape, offset] : asked.boxes) {
    auto within = found->second.memory.with(memory);
    auto hull = check_readable(within);
    if (!hull || hull->begin < 0 || hull->end > found->second.bytes ||
        !box{offset, memory.shape}.fits(global_shape))
      return lines_.refuse(from, unreadable_message());
    parts->push_back(digest_part::of(std::move(within), global_shape, offset));
  }
  digesting_.emplace_back(from, box_.watch(digest_in_background(box_.transfers(), parts)));
}

void blob_store::advance() {
  digesting_.remove_if([&](const auto& one) {
    const auto& [from, pending] = one;
    if (!pending.done())
      return false;
    auto sums = pending.get();
    sums ? lines_.answer(from, *sums) : lines_.refuse(from, sums.error());
    return true;
  });
  claims_.remove_if([&](const claim& one) { return decide(one); });
}

void blob_store::drop_if(const std::function<bool(const kept_blob&)>& test) {
  std::erase_if(blobs_, [&](const auto& entry) {
    const auto& one = entry.second;
    live_ -= test(one) && !one.is_retired ? one.bytes : 0;
    return test(one);
  });
}

/// Nobody else knows a home's blobs, so they end with it.
void blob_store::watch(const volume_handle& home) {
  lines_.request_with_retry(home, ask_usage{}, [this, home](bool lives) {
    if (lives)
      return lines_.ask(home, await_end{}, [this, home](const auto&) { watch(home); });
    watched_.erase(home.id);
    claims_.remove_if([&](const claim& one) { return one.asked.home.id == home.id; });
    drop_if([&](const kept_blob& one) { return one.home == home.id; });
  });
}

} // namespace shardwire::storage
