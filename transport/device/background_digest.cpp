#include "shardwire/transport/device/background_digest.hpp"

#include <bit>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {
namespace {

// These two are in the units of `digest_cost`.
constexpr int64_t digest_share_cost = 1 << 20;
constexpr int64_t inline_digest_cost = 512 << 10; // Waking a thread would take about as long.
constexpr int digest_shares_per_turn = 8;

/// What a thread takes at a time: several small parts, or one slice of a large one.
struct digest_share {
  size_t first = 0;
  size_t count = 0;
  int64_t slice = 0;
  int64_t slices = 1;
};

struct digest_work {
  /// Checks the parts, and sorts them into `shares` and `on_gpus`.
  expected<void> share_out() {
    int64_t room = 0; // In the last share.
    for (size_t i = 0; i < parts->size(); ++i) {
      const auto& part = (*parts)[i];
      SHARDWIRE_CHECK(check_digest_part(part));
      if (part.memory.device.kind != device_kind::cpu) {
        on_gpus.push_back(i);
        continue;
      }
      auto cost = digest_cost(part);
      host_cost += cost;
      if (cost >= 2 * digest_share_cost) {
        auto slices = static_cast<int64_t>(std::bit_floor<uint64_t>(cost / digest_share_cost));
        for (int64_t slice = 0; slice < slices; ++slice)
          shares.push_back({i, 1, slice, slices});
        room = 0;
        continue;
      }
      if (room <= 0) {
        shares.push_back({i});
        room = digest_share_cost;
      }
      shares.back().count = i + 1 - shares.back().first;
      room -= cost;
    }
    return {};
  }

  void add(const digest_share& share) {
    if (share.slices > 1)
      std::atomic_ref{sums[share.first]} +=
          digest_of_slice((*parts)[share.first], seed, share.slice, share.slices);
    else
      add_digests(std::span{*parts}.subspan(share.first, share.count), seed,
                  std::span{sums}.subspan(share.first, share.count));
  }

  std::shared_ptr<const std::vector<digest_part>> parts;
  uint64_t seed = 0;
  std::vector<digest> sums;
  std::vector<digest_share> shares;
  int64_t host_cost = 0;
  std::vector<size_t> on_gpus;
};

struct digest_job : std::enable_shared_from_this<digest_job> {
  digest_job(worker_pool& pool, std::shared_ptr<digest_work> given)
      : workers(pool), work(std::move(given)) {}

  void queue_turn() {
    workers.post([self = shared_from_this()] { self->take_turn(); });
  }

  /// Goes to the back of the queue now and then, so that transfers are not starved.
  void take_turn() {
    auto stopped = stop.get_future();
    for (int i = 0; i < digest_shares_per_turn; ++i) {
      auto index = next++;
      if (index >= work->shares.size() || stopped.done()) {
        if (--running == 0)
          done.set(stopped.done() ? stopped.get() : expected<void>{});
        return;
      }
      work->add(work->shares[index]);
    }
    queue_turn();
  }

  worker_pool& workers;
  std::shared_ptr<digest_work> work;
  std::atomic<size_t> next = 0;
  std::atomic<int64_t> running = 0;
  promise<void> stop;
  promise<void> done;
};

future<void> digest_on_threads(worker_pool& workers, const std::shared_ptr<digest_work>& work) {
  auto shared = std::make_shared<digest_job>(workers, work);
  shared->done.on_cancel(
      [stop = shared->stop](const error& reason) { stop.set(unexpected{reason}); });
  auto threads = std::min<int64_t>(std::ssize(work->shares), workers.size());
  shared->running = threads;
  for (int64_t i = 0; i < threads; ++i)
    shared->queue_turn();
  return shared->done.get_future();
}

} // namespace

future<std::vector<digest>> digest_in_background(
    engine& transfers, std::shared_ptr<const std::vector<digest_part>> parts, uint64_t seed) {
  using digests = std::vector<digest>;
  if (parts == nullptr)
    return future<digests>::of(digests{});
  auto count = parts->size();
  auto work = std::make_shared<digest_work>(digest_work{std::move(parts), seed, digests(count)});
  if (auto fine = work->share_out(); !fine)
    return future<digests>::of(unexpected{fine.error()});
  std::vector<future<void>> steps;
  if (!work->on_gpus.empty())
    steps.push_back(cuda::run_digests(*work->parts, work->on_gpus, seed, work->sums));
  if (work->host_cost > inline_digest_cost)
    steps.push_back(digest_on_threads(transfers.core().workers, work));
  else
    add_digests(*work->parts, seed, work->sums);
  auto all = when_all(steps);
  promise<digests> result;
  result.on_cancel(all.weak_cancel());
  all.on_done([result, work](const expected<void>& outcome) {
    work->parts.reset(); // Before the result, so that the caller finds its memory released.
    result.set(outcome.map([&] { return std::move(work->sums); }));
  });
  return result.get_future();
}

} // namespace shardwire
