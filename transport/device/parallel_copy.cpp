#include "shardwire/transport/device/parallel_copy.hpp"

#include <algorithm>

#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/transport/cuda/work.hpp"

namespace shardwire {
namespace {

constexpr int chunks_per_turn = 8;

/// Shares one transfer's bytes among worker threads, and reports once all of them have stopped.
class copy_job : public std::enable_shared_from_this<copy_job> {
public:
  copy_job(const backend_context& context, std::shared_ptr<transfer> work, piece_copier copier,
           callback<void> done)
      : context_(context),
        work_(std::move(work)),
        copier_(std::move(copier)),
        done_(std::move(done)) {
    ends_.reserve(work_->pieces.size());
    for (const auto* piece : work_->pieces)
      ends_.push_back(size_ += piece->pattern.bytes());
  }

  void start() {
    auto workers = std::clamp<int64_t>(size_ / work_->chunk_bytes, 1, work_->parallelism);
    running_ = workers;
    for (int64_t i = 0; i < workers; ++i)
      queue_turn();
  }

private:
  void queue_turn() {
    context_.workers.post([self = shared_from_this()] { self->take_turn(); });
  }

  /// Goes to the back of the queue now and then, so that small transfers are not starved.
  void take_turn() {
    for (int i = 0; i < chunks_per_turn; ++i) {
      auto begin = next_.fetch_add(work_->chunk_bytes);
      if (begin >= size_ || work_->abandoned || failed_)
        return leave();
      copy_chunk({begin, std::min(begin + work_->chunk_bytes, size_)});
    }
    queue_turn();
  }

  void copy_chunk(byte_range chunk) {
    size_t piece = std::upper_bound(ends_.begin(), ends_.end(), chunk.begin) - ends_.begin();
    std::vector<piece_range> parts;
    for (auto at = chunk.begin; at < chunk.end; ++piece) {
      auto start = piece == 0 ? 0 : ends_[piece - 1];
      byte_range range{at - start, std::min(ends_[piece], chunk.end) - start};
      if (range.size() > 0)
        parts.push_back({piece, range});
      at += range.size();
    }
    if (auto copied = copier_(parts); copied)
      work_->count(chunk.size(), std::ssize(parts));
    else if (!failed_.exchange(true))
      outcome_ = copied;
  }

  void leave() {
    if (--running_ > 0)
      return;
    // Moved out, so that what they hold is released on the loop and not on this thread.
    context_.loop.post([work = std::move(work_), copier = std::move(copier_),
                        done = std::move(done_),
                        outcome = outcome_] { done(work->abandoned ? aborted() : outcome); });
  }

  backend_context context_;
  std::shared_ptr<transfer> work_;
  piece_copier copier_;
  callback<void> done_;
  std::vector<int64_t> ends_;
  int64_t size_ = 0;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> running_ = 0;
  std::atomic<bool> failed_ = false;
  expected<void> outcome_;
};

} // namespace

void copy_in_parallel(const backend_context& context, std::shared_ptr<transfer> work,
                      piece_copier copier, callback<void> done) {
  std::make_shared<copy_job>(context, std::move(work), std::move(copier), std::move(done))->start();
}

void copy_on_gpu(const backend_context& context, const std::shared_ptr<transfer>& work,
                 const std::vector<std::byte*>& buffers, std::function<expected<void>()> check,
                 callback<void> done) {
  std::vector<cuda::device_copy> copies;
  copies.reserve(buffers.size());
  for (const auto* piece : work->pieces) {
    if (piece->is_cast()) { // Only a read may be one.
      view source{buffers[copies.size()], piece->remote.geometry()};
      copies.push_back(
          cuda::device_copy::between(piece->home, source, piece->local, piece->buffer().name));
      continue;
    }
    auto* remote = buffers[copies.size()] + piece->remote_offset;
    auto* local = piece->local.data();
    copies.push_back(
        work->way == direction::read
            ? cuda::device_copy{piece->home, remote, local, piece->pattern}
            : cuda::device_copy{piece->home, local, remote, piece->pattern.reversed()});
  }
  cuda::copy_watcher watcher{
      [&same = *work, check = std::move(check)] { return same.abandoned ? aborted() : check(); },
      [&same = *work](int64_t bytes, int64_t requests) { same.count(bytes, requests); }};
  // Moved on, so that what they hold is released on the loop.
  cuda::run_copies(std::move(copies), cuda::lane::on_device, std::move(watcher))
      .on_done([loop = context.loop.shared_from_this(), kept = work,
                done = std::move(done)](const expected<void>& outcome) mutable {
        loop->post([kept = std::move(kept), done = std::move(done), outcome] { done(outcome); });
      });
}

locality copied_by_threads(const backend_context& context, reach kind, std::string_view transport,
                           std::string reason) {
  // Small enough that a cancelled transfer stops within a millisecond or so.
  constexpr int64_t chunk_bytes = 1 << 20;
  return {kind, std::string{transport}, std::move(reason), chunk_bytes, context.workers.size()};
}

void prefetch_mapped(const transfer& work, const piece_range& part, const std::byte* buffer) {
  constexpr int64_t cache_line = 64;
  constexpr int64_t most_bytes = 4096;
  const auto& one = *work.pieces[part.piece];
  if (buffer == nullptr || work.way != direction::read || part.range.begin > 0)
    return;
  for (int64_t at = 0; at < std::min(one.pattern.run, most_bytes); at += cache_line)
    __builtin_prefetch(buffer + one.remote_offset + at, 0, 2);
}

expected<void> copy_mapped(const transfer& work, const piece_range& part, std::byte* buffer) {
  const auto& one = *work.pieces[part.piece];
  auto stores = stores_for(work.size);
  auto* remote = buffer + one.remote_offset;
  if (one.is_cast()) {
    auto to = one.local.geometry.type;
    if (auto overflow = cast_runs(one.remote.geometry().type, remote, to, one.local.data(),
                                  one.pattern, part.range, stores))
      return unexpected{overflow_error(overflow.value, to, one.buffer().name)};
  } else if (work.way == direction::read) {
    copy_runs(remote, one.local.data(), one.pattern, part.range, stores);
  } else {
    copy_runs(one.local.data(), remote, one.pattern.reversed(), part.range, stores);
  }
  return {};
}

} // namespace shardwire
