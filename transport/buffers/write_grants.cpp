#include "shardwire/transport/buffers/write_grants.hpp"

#include "shardwire/base/encoding/wire.hpp"

namespace shardwire {
namespace {

struct grant_entry {
  uint32_t id = 0;
  uint64_t generation = 0;
  errc refusal{};

  static void fields(auto& self, auto& visit) { visit(self.id, self.generation, self.refusal); }
};

} // namespace

void grant_holder::acquire(const std::shared_ptr<transfer>& work,
                           const std::shared_ptr<void>& channel, task proceed) {
  std::map<control_type, std::vector<grant_entry>> missing;
  std::vector<uint64_t> used;
  for (const auto* buffer : buffers_of(work->pieces)) {
    auto [entry, added] = grants_.try_emplace(buffer->generation);
    ++entry->second.users;
    used.push_back(buffer->generation);
    if (added)
      missing[buffer->rights == access_rights::read_write ? control_type::grant_request
                                                          : control_type::hold_request]
          .push_back({buffer->id, buffer->generation});
  }
  work->held.emplace_back(nullptr, [this, channel, used = std::move(used)](void*) {
    for (auto generation : used) {
      --grants_.at(generation).users;
      forget_if_over(generation);
    }
  });
  for (const auto& [request, entries] : missing)
    control_->send(request, encode(entries));
  if (waiter one{work, std::move(proceed)}; !try_to_start(one))
    waiting_.push_back(std::move(one));
}

bool grant_holder::try_to_start(const waiter& one) {
  for (const auto* buffer : buffers_of(one.work->pieces)) {
    auto state = grants_.at(buffer->generation);
    if (!state.answered)
      return false;
    if (state.revoked || state.refusal != errc{}) {
      one.work->end(refused(state.revoked ? errc::stale_handle : state.refusal, *buffer));
      return true;
    }
  }
  one.proceed();
  return true;
}

void grant_holder::forget_if_over(uint64_t generation) {
  const auto& state = grants_.at(generation);
  if (state.users > 0 || (!state.revoked && state.refusal == errc{}))
    return;
  if (state.revoked) {
    std::shared_ptr<const void> receipt{
        nullptr, [weak = std::weak_ptr{control_}, generation](const void*) {
          if (auto control = weak.lock())
            control->send(control_type::released, encode(generation));
        }};
    if (on_release)
      on_release(generation, receipt);
  }
  grants_.erase(generation);
}

bool grant_holder::receive(const control_message& message) {
  if (uint64_t generation = 0; message.type == control_type::revoke) {
    if (!decode(message.payload, generation))
      return false;
    grants_[generation].revoked = true;
    forget_if_over(generation);
    return true;
  }
  std::vector<grant_entry> answers;
  if (message.type != control_type::grant_reply || !decode(message.payload, answers))
    return false;
  for (const auto& answer : answers) {
    auto& state = grants_[answer.generation];
    state.answered = true;
    state.refusal = answer.refusal;
    forget_if_over(answer.generation);
  }
  // One at a time, because starting a transfer may close the channel and empty the list.
  for (auto left = waiting_.size(); left > 0 && !waiting_.empty(); --left) {
    auto one = std::move(waiting_.front());
    waiting_.pop_front();
    if (!try_to_start(one))
      waiting_.push_back(std::move(one));
  }
  return true;
}

void grant_holder::abort(transfer& work) {
  if (waiting_.remove_if([&](const waiter& one) { return one.work.get() == &work; }) > 0)
    work.end(aborted());
}

void grant_holder::close(const error& reason) {
  for (const auto& one : std::exchange(waiting_, {}))
    one.work->end(unexpected{reason}, next_step::retry_innocent);
}

bool grant_issuer::receive(const control_message& message) {
  if (uint64_t generation = 0; message.type == control_type::released)
    return decode(message.payload, generation) && held_.erase(generation) == 1;
  std::vector<grant_entry> entries;
  auto way = message.type == control_type::hold_request ? direction::read : direction::write;
  if ((way == direction::write && message.type != control_type::grant_request) ||
      !decode(message.payload, entries))
    return false;
  for (auto& entry : entries) {
    auto record = buffers_.lend(entry.id, entry.generation, way);
    entry.refusal = record ? errc{} : record.error();
    if (record)
      held_[entry.generation] = *record;
    has_lent_gpu_memory_ |= record && (*record)->home != nullptr;
  }
  control_->send(control_type::grant_reply, encode(entries));
  return true;
}

void grant_issuer::revoke(uint64_t generation) {
  if (held_.contains(generation))
    control_->send(control_type::revoke, encode(generation));
}

bool grant_issuer::release_host_memory() {
  std::erase_if(held_, [](const auto& entry) { return entry.second->home == nullptr; });
  return !held_.empty();
}

void grant_issuer::keep_forever() {
  static std::mutex mutex;
  static auto* kept = new std::vector<std::shared_ptr<void>>;
  std::lock_guard lock{mutex};
  for (const auto& [generation, record] : std::exchange(held_, {}))
    kept->push_back(record->memory->owner);
}

} // namespace shardwire
