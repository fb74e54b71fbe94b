#include "shardwire/services/sync/reader/streaming.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/shm/huge_pages.hpp"

namespace shardwire::sync {
namespace {

/// Every byte of a stream lands in new memory, where faults on small pages would take longer than
/// the copy. A mapping also goes back to the system as soon as the consumer drops the tensor.
std::shared_ptr<void> map_new_huge_pages(size_t size) {
  auto mapped = size + huge_page;
  void* room = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED)
    return nullptr;
  auto* first = static_cast<std::byte*>(room) + -reinterpret_cast<uintptr_t>(room) % huge_page;
  ::madvise(first, size / huge_page * huge_page, MADV_HUGEPAGE);
  return {first, [room, mapped](void*) { ::munmap(room, mapped); }};
}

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

streaming::streaming(mailbox& box, setup given)
    : box_(box),
      given_(std::move(given)),
      landing_(box, given_.sizes),
      sources_(box, layout_.wanted, {"*"}, given_.sizes.slot_bytes, given_.options.rename) {
  sources_.before_planning = [this](const catalog_list& offers) -> expected<void> {
    // Several batches fit in the queue, so that one is fetched while the others are consumed.
    SHARDWIRE_TRY(made, stream_layout::of(offers, given_.options, given_.queue->capacity() / 4));
    layout_ = std::move(made);
    return {};
  };
  sources_.leases_every_source = !given_.options.parts;
  sources_.assign(given_.sources);
  box_.waker()();
}

void streaming::advance() {
  if (!failure_ && (!is_open_ || batch_) && box_.is_due(given_.limit.deadline))
    stop(lateness());
  if (!failure_ && !is_open_)
    if (auto opened = open(); !opened)
      stop(opened.error());
  if (!failure_ && is_open_)
    if (auto fetched = fetch(); !fetched)
      stop(fetched.error());
  if (!failure_)
    return keep_leases();
  if (batch_ && batch_->reads->advance() == false)
    return;
  batch_.reset();
  replicas_.reset();
  leases_.reset();
  given_.opened.set(unexpected{*failure_});
  given_.queue->fail(*failure_);
}

void streaming::stop(const error& reason) {
  failure_ = failure_.value_or(reason);
  if (batch_)
    batch_->reads->abort(reason);
}

void streaming::add_figures(sync_figures& sums) const {
  if (failure_ && failure_->code != errc::cancelled)
    ++sums.failed_pulls;
}

expected<bool> streaming::open() {
  auto agreed = agree();
  while (!agreed && leases_ &&
         (agreed.error().code == errc::version_gone ? !given_.options.version
                                                    : retries_.allows(agreed.error()))) {
    replicas_.reset();
    leases_.reset();
    agreed = agree();
  }
  if (!agreed || !*agreed)
    return agreed;
  replicas_.reset();
  divide_plan();
  report_.plans = sources_.plans_made();
  given_.queue->add({}, false, report_);
  is_open_ = true;
  given_.opened.set(leases_->version());
  return true;
}

expected<bool> streaming::agree() {
  if (!leases_) {
    SHARDWIRE_TRY(plan, sources_.current());
    if (!plan)
      return false;
    ++report_.attempts;
    leases_.emplace(plan, agreement::terms{.exactly = given_.options.version});
  }
  if (!replicas_) {
    if (auto agreed = leases_->advance(combined_); !agreed || !*agreed)
      return agreed;
    replicas_.emplace(layout_.wanted, *leases_);
  }
  return replicas_->advance();
}

void streaming::divide_plan() {
  numbered_by_batch_ = layout_.numbered_by_batch();
  const auto& plan = leases_->plan();
  for (const auto& one : plan.shares)
    unread_.push_back(layout_.divide(plan.planned.reads->by_source[one.index()]));
  release_finished_sources();
}

expected<void> streaming::fetch() {
  while (next_batch_ < layout_.batches.size()) {
    for (size_t i = 0; i < unread_.size(); ++i)
      if (const auto* lease = leases_->lease(i); lease != nullptr && lease->failure)
        return unexpected{*lease->failure};
    if (!batch_) {
      if (!given_.queue->has_room_for(layout_.batches[next_batch_].cost))
        return {};
      SHARDWIRE_CHECK(start_batch());
    }
    SHARDWIRE_TRY(is_read, batch_->reads->advance());
    if (!is_read)
      return {};
    finish_batch();
  }
  return {};
}

expected<void> streaming::start_batch() {
  const auto& next = layout_.batches[next_batch_];
  buffer_set memory{random_id()};
  for (const auto& one : std::span{layout_.items}.subspan(next.first, next.count)) {
    auto made = allocate_streamed(one, given_.options.device);
    if (!made)
      return fail_tensor(made.error().code, (*layout_.wanted.names)[one.name], "{}",
                         made.error().cause);
    memory.views.push_back(std::move(*made));
  }
  given_.limit.deadline = now() + given_.limit.timeout;
  box_.wake_by(given_.limit.deadline);
  auto& [target, shares, reads] = batch_.emplace(open_batch{std::move(memory)});
  reads.emplace(read_context{box_, landing_, target, given_.limit.deadline, report_},
                buffer_mask(next.count, true));
  for (size_t i = 0; i < unread_.size(); ++i)
    if (auto own = unread_[i].extract(next_batch_)) {
      shares.push_back(
          leases_->plan().shares[i].restricted_to(numbered_by_batch_, std::move(own.mapped())));
      reads->add(shares.back(), *leases_->lease(i),
                 unread_[i].empty() ? reading::lease_use::last : reading::lease_use::goes_on);
    }
  return {};
}

void streaming::finish_batch() {
  auto first = layout_.batches[next_batch_++].first;
  std::vector<streamed_tensor> tensors;
  tensors.reserve(batch_->memory.views.size());
  for (auto& one : batch_->memory.views)
    tensors.push_back({(*layout_.wanted.names)[layout_.items[first++].name], std::move(one)});
  batch_.reset();
  release_finished_sources();
  given_.queue->add(std::move(tensors), next_batch_ == layout_.batches.size(), report_);
}

void streaming::release_finished_sources() {
  for (size_t i = 0; i < unread_.size(); ++i)
    if (unread_[i].empty())
      leases_->release(i);
}

/// Waiting for the consumer counts as progress, since `max_hold` bounds that. A stuck transfer does
/// not.
void streaming::keep_leases() {
  auto bytes = bytes_moved_by(box_.transfers());
  if (std::exchange(bytes_seen_, bytes) != bytes || !batch_ || !batch_->reads->is_transferring())
    progress_ = now();
  if (leases_)
    leases_->keep_leases(progress_);
}

error streaming::lateness() const {
  const auto* slowest = batch_ ? batch_->reads->slowest() : nullptr;
  return too_late(slowest != nullptr ? still_being_read(*slowest, leases_->version())
                  : replicas_        ? replicas_->delay()
                  : leases_          ? leases_->delay()
                                     : sources_.delay(),
                  given_.limit.timeout);
}

} // namespace shardwire::sync
