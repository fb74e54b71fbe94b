#include "shardwire/services/sync/reader/streaming.hpp"

#include <cstdlib>

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/services/sync/reader/quantising.hpp"
#include "shardwire/transport/shm/huge_pages.hpp"

namespace shardwire::sync {
namespace {

expected<view> allocate_streamed(const stream_layout::item& wanted, device where) {
  if (where.kind == device_kind::cuda)
    return allocate_on_gpu(where.index, wanted.type, wanted.shape);
  constexpr size_t alignment = 64; // As PyTorch's own tensors have.
  auto size = static_cast<size_t>(*byte_count(wanted.type, wanted.shape));
  auto memory =
      size >= huge_page
          ? map_new_huge_pages(size)
          : std::shared_ptr<void>{std::aligned_alloc(alignment, (size / alignment + 1) * alignment),
                                  std::free};
  if (!memory)
    return fail(errc::limit, "out of memory for {} bytes; keep fewer of the stream's tensors",
                size);
  return view::dense(memory.get(), wanted.type, wanted.shape, memory);
}

} // namespace

streaming::streaming(service_actor& self, setup given)
    : self_(self),
      given_(std::move(given)),
      landing_(self.transfers(), given_.sizes, given_.home),
      sources_(self, layout_.wanted, {"*"}, given_.sizes.slot_bytes, given_.options.rename) {
  sources_.before_planning = [this](const catalog_list& offers) -> expected<void> {
    sources_.quantised = {offers, given_.options.quantize, given_.options.fused};
    auto stored = sources_.quantised.all().empty()
                      ? offers
                      : quantise_plan::of(sources_.quantised, offers).map(&quantise_plan::offers);
    SHARDWIRE_CHECK(stored);
    // Several batches fit in the queue, so that one is fetched while the others are consumed.
    SHARDWIRE_TRY(made, stream_layout::of(*stored, given_.options, given_.queue->capacity() / 4));
    layout_ = std::move(made);
    return {};
  };
  sources_.leases_every_source = !given_.options.parts;
  sources_.assign(given_.sources);
}

future<void> streaming::stop(const error& reason) {
  given_.queue->fail(reason);
  return future<void>::of({});
}

void streaming::fail_stream(const error& reason) {
  has_failed_ = reason.code != errc::cancelled;
  leases_.reset();
  given_.queue->fail(reason);
}

future<int64_t> streaming::open() {
  SHARDWIRE_AWAIT(agreed, within(given_.limit, agree()));
  if (!agreed) {
    fail_stream(agreed.error());
    co_return unexpected{agreed.error()};
  }
  auto version = leases_->version();
  leases_->on_change = [this] { changed_.notify(); };
  numbered_by_batch_ = layout_.numbered_by_batch();
  const auto& plan = leases_->plan();
  for (const auto& one : plan.shares)
    unread_.push_back(layout_.divide(plan.planned.reads->by_source[one.index()]));
  release_finished_sources();
  report_.plans = sources_.plans_made();
  given_.queue->add({}, false, report_);
  self_.tasks.add(fetch_all()).on_done([this](const expected<void>& outcome) {
    if (!outcome)
      fail_stream(outcome.error());
  });
  co_return version;
}

future<void> streaming::agree() {
  last_pull_sources combined;
  for (retry_budget retries;;) {
    leases_.reset();
    SHARDWIRE_CO_TRY(plan, sources_.current());
    ++report_.attempts;
    leases_.emplace(plan, agreement::terms{.exactly = given_.options.version}, &progress_);
    SHARDWIRE_AWAIT(agreed, leases_->reach(combined));
    if (agreed) {
      SHARDWIRE_AWAIT(quantised, quantise_at_sources(*leases_));
      agreed = quantised;
    }
    if (agreed) {
      SHARDWIRE_AWAIT(compared, compare_replicas(layout_.wanted, *leases_));
      agreed = compared;
    }
    if (agreed || !retries.allows(agreed.error(), !given_.options.version))
      co_return agreed;
  }
}

future<void> streaming::fetch_all() {
  for (uint32_t next = 0; next < layout_.batches.size();) {
    for (size_t i = 0; i < unread_.size(); ++i)
      if (const auto* held = leases_->lease_of(i); held != nullptr && held->failure)
        co_return unexpected{*held->failure};
    if (!given_.queue->has_room_for(layout_.batches[next].cost)) {
      SHARDWIRE_CO_CHECK(changed_.wait());
      continue;
    }
    auto limit = time_limit::of(given_.limit.timeout);
    SHARDWIRE_CO_CHECK(within(limit, fetch_batch(next++, limit)));
  }
  co_return {};
}

future<void> streaming::fetch_batch(uint32_t number, time_limit limit) {
  auto items = std::span{layout_.items}.subspan(layout_.batches[number].first,
                                                layout_.batches[number].count);
  buffer_set memory{random_id()};
  for (const auto& one : items) {
    auto made = allocate_streamed(one, given_.options.device);
    if (!made)
      co_return fail_tensor(made.error().code, (*layout_.wanted.names)[one.name], "{}",
                            made.error().cause);
    memory.views.push_back(std::move(*made));
  }
  auto run = landing_.start_execution(limit.deadline, progress_.counted);
  buffer_mask all(items.size(), true);
  std::list<source_plan> parts;
  std::vector<future<void>> reads;
  for (size_t i = 0; i < unread_.size(); ++i)
    if (auto own = unread_[i].extract(number)) {
      parts.push_back(
          leases_->plan().shares[i].restricted_to(numbered_by_batch_, std::move(own.mapped())));
      reads.push_back(read_leased(run, parts.back(), *leases_->lease_of(i), memory, all,
                                  unread_[i].empty() ? lease_use::last : lease_use::goes_on));
    }
  SHARDWIRE_CO_CHECK(all_or_cancel(reads));
  parts.clear(); // From here on, only the consumer holds the memory.
  report_.moved.add(run.moved);
  report_.packed_bytes += run.packed_bytes;
  std::vector<streamed_tensor> tensors;
  tensors.reserve(items.size());
  for (const auto& one : items)
    tensors.push_back({(*layout_.wanted.names)[one.name], std::move(memory.views[tensors.size()])});
  release_finished_sources();
  given_.queue->add(std::move(tensors), number + 1 == layout_.batches.size(), report_);
  co_return {};
}

void streaming::release_finished_sources() {
  for (size_t i = 0; i < unread_.size(); ++i)
    if (unread_[i].empty())
      leases_->release(i);
}

} // namespace shardwire::sync
