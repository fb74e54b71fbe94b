#include "shardwire/services/store/blob_store.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_digest.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::storage {
namespace {

constexpr int64_t usual_segment = 64 << 20;

/// A blob's buffers and its key's record take about this much beside its bytes.
constexpr int64_t bookkeeping_bytes = 4 << 10;

/// So many blobs may be kept whatever the capacity.
constexpr int64_t few_blobs = 4096;

} // namespace

blob_store::blob_store(service_actor& self, volume_clients& volumes, int64_t limit)
    : capacity(limit),
      self_(self),
      volumes_(volumes),
      pool_(std::min(limit, usual_segment), limit) {}

expected<view> blob_store::allocate(int64_t bytes) {
  SHARDWIRE_TRY(memory, pool_.take(bytes));
  *used_ += bytes;
  auto* data = memory.get();
  auto release = [this, memory = std::move(memory), used = used_, bytes,
                  home = executor::current()->share()](void*) mutable {
    memory.reset();
    *used -= bytes;
    home->post([this] { released_.notify(); });
  };
  return view::dense(data, dtype::u8, {bytes}, {data, std::move(release)});
}

expected<void> blob_store::check_room(int64_t bytes) const {
  if (bytes < 0 || bytes > capacity - live_)
    return fail(errc::limit,
                "it is full: {} more bytes do not fit, with {} of {} in use; delete keys or raise "
                "the capacity, which needs room for both the old and the new value of a key that "
                "is overwritten, and for shards that wait for other writers",
                bytes, live_, capacity);
  if (std::ssize(blobs_) >= std::max(capacity / bookkeeping_bytes, few_blobs))
    return fail(errc::limit,
                "it is full: it keeps {} values, one for each {} bytes of its capacity; put small "
                "tensors together in a state dict, or raise the capacity",
                blobs_.size(), bookkeeping_bytes);
  return {};
}

future<reserved_blob> blob_store::grant(reserve asked) {
  bool is_overdue = false;
  timer patience;
  while (true) {
    SHARDWIRE_CO_CHECK(check_room(asked.bytes));
    if (asked.bytes <= capacity - used())
      break;
    if (is_overdue) {
      // Readers of replaced values then start again on the new ones.
      drop_if(std::mem_fn(&kept_blob::is_retired));
      if (auto held = used() - live_; held > capacity)
        co_return fail(
            errc::limit,
            "frozen writers still hold {} bytes of its memory; resume those processes, or end them",
            held);
      break;
    }
    if (!patience)
      patience = {*executor::current(), self_.transfers().core().options.max_hold, [&] {
                    is_overdue = true;
                    released_.notify();
                  }};
    SHARDWIRE_CO_CHECK(released_.wait());
  }
  SHARDWIRE_CO_TRY(memory, allocate(asked.bytes));
  blobs_[asked.id] = {asked.home.id, asked.bytes, memory};
  live_ += asked.bytes;
  if (watched_.insert(asked.home.id).second)
    self_.tasks.add(watch(asked.home));
  auto& core = self_.transfers().core();
  SHARDWIRE_CO_TRY(pins, core.pin_all({memory}));
  auto& made = blobs_.at(asked.id); // Whatever drops it has cancelled this.
  SHARDWIRE_CO_TRY(writable, core.expose(memory, {access_rights::read_write}, pins.front()));
  SHARDWIRE_CO_TRY(readable, core.expose(memory, {}, pins.front()));
  made.writable = writable;
  made.readable = readable;
  co_return reserved_blob{writable.handle().to_bytes(), readable.handle().to_bytes()};
}

future<reserved_blob> blob_store::handle(client_id, const reserve& asked) {
  auto granted = grant(asked);
  if (!granted.done()) {
    claims_[asked.id] = {asked.home.id, granted.weak_cancel()};
    granted.on_done([this, id = asked.id](const auto&) { claims_.erase(id); });
  }
  return granted;
}

void blob_store::handle(client_id, seal asked) {
  if (auto found = blobs_.find(asked.id); found != blobs_.end())
    found->second.writable = {};
}

void blob_store::handle(client_id, retire asked) {
  if (auto found = blobs_.find(asked.id); found != blobs_.end())
    live_ -= std::exchange(found->second.is_retired, true) ? 0 : found->second.bytes;
}

expected<void> blob_store::handle(client_id client, free_blob asked) {
  handle(client, retire{asked.id});
  blobs_.erase(asked.id);
  if (auto open = claims_.extract(asked.id))
    open.mapped().cancel({errc::cancelled, "the put has ended"});
  return {};
}

future<digest_list> blob_store::handle(client_id, digest_boxes asked) {
  auto found = blobs_.find(asked.blob);
  if (found == blobs_.end())
    co_return fail(errc::stale_handle, "a writer's shards have gone");
  auto parts = std::make_shared<std::vector<digest_part>>();
  for (const auto& one : asked.boxes) {
    auto within = found->second.memory.with(one.memory);
    auto hull = check_readable(within);
    if (!hull || hull->begin < 0 || hull->end > found->second.bytes ||
        !box{one.offset, one.memory.shape}.fits(one.global_shape))
      co_return unexpected{unreadable_message()};
    parts->push_back(digest_part::of(std::move(within), one.global_shape, one.offset));
  }
  SHARDWIRE_CO_TRY(sums, digest_in_background(self_.transfers(), parts));
  co_return digest_list{std::move(sums)};
}

void blob_store::drop_if(const std::function<bool(const kept_blob&)>& test) {
  std::erase_if(blobs_, [&](const auto& entry) {
    const auto& one = entry.second;
    live_ -= test(one) && !one.is_retired ? one.bytes : 0;
    return test(one);
  });
}

/// Nobody else knows a home's blobs, so they end with it.
future<void> blob_store::watch(volume_handle home) {
  while (true) {
    SHARDWIRE_CO_TRY(lives, volumes_.ask_until_answered(home, ask_usage{}));
    if (!lives)
      break;
    SHARDWIRE_CO_CHECK(when_done(volumes_.ask(home, await_end{})));
  }
  watched_.erase(home.id);
  for (const auto& [id, one] : claims_)
    if (one.home == home.id)
      one.cancel({errc::cancelled, "its home has ended"});
  drop_if([&](const kept_blob& one) { return one.home == home.id; });
  co_return {};
}

} // namespace shardwire::storage
