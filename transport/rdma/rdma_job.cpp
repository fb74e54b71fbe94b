#include "shardwire/transport/rdma/rdma_job.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

/// The extent that holds a byte of the buffer, and that byte's offset within it.
std::pair<const extent*, int64_t> locate(const buffer_route& route, int64_t offset) {
  const auto* part = route.extents.data();
  for (; offset >= static_cast<int64_t>(part->length); ++part)
    offset -= static_cast<int64_t>(part->length);
  return {part, offset};
}

const pin::part& part_at(const pin& memory, const std::byte* address) {
  return *std::partition_point(memory.parts.begin(), memory.parts.end(),
                               [&](const pin::part& part) { return part.range.end <= address; });
}

} // namespace

expected<void> check_keys_of(const buffer_route& route, size_t rails) {
  auto has_keys = [&](const extent& part) { return part.keys.size() == rails; };
  if (has_keys(route.guard) && std::ranges::all_of(route.extents, has_keys))
    return {};
  return fail(errc::unavailable, "the handle has no key for each of the owner's rails");
}

rdma_job::rdma_job(std::shared_ptr<transfer> work, std::string_view transport)
    : work_(std::move(work)), transport_(transport), buffers_(buffers_of(work_->pieces)) {
  phase_ = work_->way == direction::write ? phase::first_check : phase::bytes;
  skip_finished_pieces();
}

void rdma_job::skip_finished_pieces() {
  while (cursor_.done() && next_piece_ < work_->pieces.size()) {
    piece_ = work_->pieces[next_piece_++];
    route_ = piece_->buffer().route(transport_);
    cursor_ = run_cursor{piece_->pattern, {0, piece_->pattern.bytes()}};
  }
}

bool rdma_job::has_requests_for_any_rail() const {
  return outcome_ && (phase_ == phase::bytes ? !cursor_.done() : next_buffer_ < buffers_.size());
}

bool rdma_job::has_requests_for(const request_queue& queue) const {
  return has_requests_for_any_rail() ||
         (outcome_ && phase_ == phase::last_check && unflushed_rails_.contains(queue.local_rail));
}

void rdma_job::add_request(request_queue& queue) {
  phase_ == phase::bytes ? add_bytes(queue) : add_check(queue);
}

void rdma_job::add_requests(request_queue& queue) {
  while (has_requests_for(queue) && queue.has_room())
    add_request(queue);
}

void rdma_job::add_check(request_queue& queue) {
  unflushed_rails_.erase(queue.local_rail);
  // A rail that needs only a flush checks the last buffer again.
  next_buffer_ = std::min(next_buffer_, buffers_.size() - 1);
  // Buffers made one after another have neighbouring words, which one read fetches.
  const auto& first = guard_of(next_buffer_);
  size_t words = 1;
  for (; words < request_queue::max_words_per_read && next_buffer_ + words < buffers_.size();
       ++words)
    if (const auto& next = guard_of(next_buffer_ + words);
        next.base != first.base + words * sizeof(uint64_t) || next.keys != first.keys)
      break;
  queue.add_word_read(first.base, first.keys[queue.remote_rail], {this, 0, next_buffer_, words});
  next_buffer_ += words;
  ++in_flight_;
}

void rdma_job::add_bytes(request_queue& queue) {
  auto run = cursor_.peek();
  auto [remote, within] = locate(*route_, piece_->remote_offset + run.source);
  auto* local = piece_->local.data() + run.target;
  auto length = std::min({run.length, work_->chunk_bytes, queue.next_request_bytes(),
                          static_cast<int64_t>(remote->length) - within});
  const registration* home = nullptr;
  if (piece_->pinned) {
    const auto& part = part_at(*piece_->pinned, local);
    length = std::min(length, part.range.end - local);
    const auto& made = part.home->registrations[work_->backend];
    home = made ? made->get() : nullptr;
  }
  if (work_->way == direction::write)
    unflushed_rails_.insert(queue.local_rail);
  if (queue.add(work_->way, remote->base + within, remote->keys[queue.remote_rail],
                {local, static_cast<size_t>(length)}, home, this))
    ++in_flight_;
  cursor_.advance(length);
  skip_finished_pieces();
}

void rdma_job::complete(const request_queue::tag& request, std::span<const uint64_t> words) {
  --in_flight_;
  if (words.empty())
    work_->count(request.bytes, 1);
  for (size_t i = 0; i < words.size(); ++i)
    if (const auto& buffer = *buffers_[request.first_word + i]; words[i] != buffer.generation)
      outcome_ = stale(buffer);
}

void rdma_job::note_drop(uint64_t generation) {
  auto found = std::ranges::find(buffers_, generation, &buffer_descriptor::generation);
  if (found != buffers_.end() && outcome_)
    outcome_ = stale(**found);
}

std::optional<expected<void>> rdma_job::advance() {
  while (in_flight_ == 0 && !has_requests_for_any_rail()) {
    if (!outcome_)
      return outcome_;
    if (phase_ == phase::last_check)
      return unflushed_rails_.empty() ? std::optional{outcome_} : std::nullopt;
    phase_ = phase_ == phase::first_check ? phase::bytes : phase::last_check;
    next_buffer_ = 0;
  }
  return std::nullopt;
}

} // namespace shardwire
