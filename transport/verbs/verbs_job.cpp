#include "shardwire/transport/verbs/verbs_job.hpp"

#include <algorithm>

namespace shardwire {
namespace {

const extent& guard_of(const buffer_descriptor& buffer) {
  return buffer.route(verbs_name)->guard;
}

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

verbs_job::verbs_job(std::shared_ptr<transfer> work)
    : work_(std::move(work)), buffers_(buffers_of(work_->pieces)) {
  phase_ = work_->way == direction::write ? phase::first_check : phase::bytes;
  skip_finished_pieces();
}

void verbs_job::skip_finished_pieces() {
  while (cursor_.done() && next_piece_ < work_->pieces.size()) {
    piece_ = work_->pieces[next_piece_++];
    route_ = piece_->buffer().route(verbs_name);
    cursor_ = run_cursor{piece_->pattern, {0, piece_->pattern.bytes()}};
  }
}

bool verbs_job::has_requests_for_any_rail() const {
  return outcome_ && (phase_ == phase::bytes ? !cursor_.done() : next_buffer_ < buffers_.size());
}

bool verbs_job::has_requests_for(const send_queue& queue) const {
  return has_requests_for_any_rail() ||
         (outcome_ && phase_ == phase::last_check && unflushed_rails_.contains(queue.local_rail()));
}

void verbs_job::add_requests(send_queue& queue) {
  while (has_requests_for(queue) && queue.has_room()) {
    if (phase_ == phase::bytes)
      add_bytes(queue);
    else
      add_check(queue);
  }
}

void verbs_job::add_check(send_queue& queue) {
  unflushed_rails_.erase(queue.local_rail());
  // A rail that needs only a flush checks the last buffer again.
  next_buffer_ = std::min(next_buffer_, buffers_.size() - 1);
  // Buffers made one after another have neighbouring words, which one read fetches.
  const auto& first = guard_of(*buffers_[next_buffer_]);
  size_t words = 1;
  for (; words < send_queue::max_words_per_read && next_buffer_ + words < buffers_.size(); ++words)
    if (const auto& next = guard_of(*buffers_[next_buffer_ + words]);
        next.base != first.base + words * sizeof(uint64_t) || next.keys != first.keys)
      break;
  queue.add_word_read(first.base, first.keys[queue.remote_rail()], {this, 0, next_buffer_, words});
  next_buffer_ += words;
  ++in_flight_;
}

void verbs_job::add_bytes(send_queue& queue) {
  auto run = cursor_.peek();
  auto [remote, within] = locate(*route_, piece_->remote_offset + run.source);
  auto* local = piece_->local.data() + run.target;
  const auto& [range, home] = part_at(*piece_->pinned, local);
  auto length = std::min({run.length, work_->chunk_bytes, queue.max_request_bytes(),
                          range.end - local, static_cast<int64_t>(remote->length) - within});
  ibv_sge part{reinterpret_cast<uintptr_t>(local), static_cast<uint32_t>(length),
               (*home->registrations[work_->backend])->local_keys[queue.local_rail()]};
  auto opcode = work_->way == direction::read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
  if (work_->way == direction::write)
    unflushed_rails_.insert(queue.local_rail());
  if (queue.add(opcode, remote->base + within, remote->keys[queue.remote_rail()], part, this))
    ++in_flight_;
  cursor_.advance(length);
  skip_finished_pieces();
}

void verbs_job::complete(const send_queue::tag& request, std::span<const uint64_t> words) {
  --in_flight_;
  if (words.empty())
    work_->count(request.bytes, 1);
  for (size_t i = 0; i < words.size(); ++i)
    if (const auto& buffer = *buffers_[request.first_word + i]; words[i] != buffer.generation)
      outcome_ = stale(buffer);
}

std::optional<expected<void>> verbs_job::advance() {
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
