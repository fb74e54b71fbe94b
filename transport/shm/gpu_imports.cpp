#include "shardwire/transport/shm/gpu_imports.hpp"

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/shm/shm_channel.hpp"

namespace shardwire {
namespace {

/// Enough to hide the round trips, and few enough for the descriptors that are on their way.
constexpr size_t most_openings = 8;

uint64_t address_of(const buffer_descriptor& buffer) {
  return buffer.route(shm_name)->extents.front().base;
}

const std::vector<uint64_t>& allocation_keys(const buffer_descriptor& buffer) {
  return buffer.route(shm_name)->extents.front().keys;
}

} // namespace

expected<void> gpu_imports::reaches(const transfer_piece& piece) const {
  if (!context_.options.gpu_ipc)
    return fail(errc::unavailable, "gpu_ipc is off");
  if (piece.home == nullptr) // Mapping it would cost this process a context.
    return fail(errc::unavailable, "the local tensor is in host memory");
  auto known = buffers_.find({piece.buffer().generation, piece.home});
  if (known != buffers_.end() && !known->second)
    return unexpected{known->second.error()};
  return {};
}

void gpu_imports::open(std::shared_ptr<transfer> work, ready_handler ready) {
  waiting_.push_back({std::move(work), std::move(ready)});
  advance();
}

gpu_imports::mapping_index::iterator gpu_imports::find_shared(const transfer_piece& piece) {
  auto begin = address_of(piece.buffer());
  auto end = begin + piece.buffer().size;
  for (auto next = mappings_.upper_bound({piece.home, begin}); next != mappings_.begin();) {
    const auto& one = (--next)->second;
    if (one.home != piece.home || one.first_end <= begin)
      break;
    if (one.last_begin < end && end <= one.end && one.keys == allocation_keys(piece.buffer()))
      return next;
  }
  return mappings_.end();
}

/// Nothing if it has yet to be mapped.
std::optional<std::byte*> gpu_imports::look_up(const transfer_piece& piece) {
  auto address = address_of(piece.buffer());
  buffer_key key{piece.buffer().generation, piece.home};
  if (auto* own = reinterpret_cast<std::byte*>(address); is_this_process_) {
    if (const auto& keys = allocation_keys(piece.buffer());
        !keys.empty() && keys.back() == reinterpret_cast<uintptr_t>(piece.home))
      return own;
    buffers_.try_emplace(key, fail(errc::unavailable, "the two are in different CUDA contexts"));
    return nullptr;
  }
  auto known = buffers_.find(key);
  if (known == buffers_.end()) {
    auto shared = find_shared(piece);
    if (shared == mappings_.end())
      return std::nullopt;
    ++shared->second.buffers;
    known = buffers_.emplace(key, shared).first;
  }
  if (!known->second)
    return nullptr;
  const auto& home = (*known->second)->second;
  return home.base + (address - home.begin);
}

void gpu_imports::advance() {
  std::list<waiter> done;
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    auto& [work, ready, bases, looked_ahead] = *next;
    while (bases.size() < work->pieces.size()) {
      auto base = look_up(*work->pieces[bases.size()]);
      if (!base)
        break;
      bases.push_back(*base);
    }
    if (bases.size() < work->pieces.size())
      open_ahead(*next);
    if (auto current = next++; bases.size() == work->pieces.size())
      done.splice(done.end(), waiting_, current);
  }
  for (const auto& [work, ready, bases, looked_ahead] : done) {
    if (std::count(bases.begin(), bases.end(), nullptr) > 0) {
      work->end(fail(errc::unavailable, "some memory cannot be mapped"), next_step::reroute);
      continue;
    }
    // For the channel may close while the GPU copies.
    for (const auto* piece : is_this_process_ ? decltype(work->pieces){} : work->pieces)
      work->held.push_back(
          (*buffers_.at({piece->buffer().generation, piece->home}))->second.memory);
    ready(bases);
  }
}

void gpu_imports::open_ahead(waiter& one) {
  const auto& pieces = one.work->pieces;
  begin_opening(*one.work, *pieces[one.bases.size()]);
  for (auto& next = one.looked_ahead = std::max(one.looked_ahead, one.bases.size() + 1);
       next < pieces.size() && openings_.size() < most_openings; ++next)
    if (!look_up(*pieces[next]))
      begin_opening(*one.work, *pieces[next]);
}

/// It does nothing while too many are under way, or one for the same allocations.
void gpu_imports::begin_opening(const transfer& work, const transfer_piece& piece) {
  const auto& keys = allocation_keys(piece.buffer());
  auto is_alike = [&](const auto& entry) {
    return entry.second.made.home == piece.home && entry.second.made.keys == keys;
  };
  if (openings_.size() >= most_openings || std::ranges::any_of(openings_, is_alike))
    return;
  auto& one = openings_[++last_opening_];
  one.buffer = piece.remote;
  one.grants = work.held;
  one.made.home = piece.home;
  one.made.keys = keys;
  one.made.memory = cuda::imported::begin(piece.home);
  one.made.memory->until_closed.push_back(until_closed_);
  ask_for_more(last_opening_);
}

void gpu_imports::ask_for_more(uint64_t number) {
  auto& one = openings_.at(number);
  const auto& buffer = one.buffer.descriptor();
  one.is_asking = true;
  control_->send(control_type::export_request, encode(number, buffer.id, buffer.generation,
                                                      std::max(one.made.end, address_of(buffer))));
}

template <class T, class Next>
void gpu_imports::after(uint64_t number, const future<T>& step, Next next) {
  step.on_done([self = shared_from_this(), loop = context_.loop.shared_from_this(), number,
                next](const expected<T>& result) {
    loop->post([self, number, next, result] {
      if (self->openings_.contains(number))
        result ? next(result) : self->finish_opening(number, unexpected{result.error()});
    });
  });
}

bool gpu_imports::receive(control_message& message) {
  uint64_t number = 0;
  bool is_last = false;
  std::optional<error> failure;
  cuda::exported next;
  if (!decode(message.payload, number, is_last, failure, next) || !openings_.contains(number) ||
      !openings_[number].is_asking)
    return false;
  if (failure) {
    finish_opening(number, unexpected{*failure});
    return true;
  }
  auto& made = openings_[number].made;
  if (next.size < 1 || (made.end != 0 && next.address != made.end))
    return false;
  made.last_begin = next.address;
  made.end = next.address + next.size;
  if (made.first_end == 0) {
    made.begin = made.last_begin;
    made.first_end = made.end;
  }
  next.file = std::make_shared<unique_fd>(std::move(message.file));
  openings_[number].received.push_back(std::move(next));
  if (is_last)
    import_received(number);
  return true;
}

void gpu_imports::import_received(uint64_t number) {
  auto& one = openings_.at(number);
  one.is_asking = false;
  after(number, one.made.memory->add(std::exchange(one.received, {})),
        [this, number, &one](const auto&) {
          if (const auto& buffer = one.buffer.descriptor();
              one.made.end < address_of(buffer) + buffer.size)
            return ask_for_more(number);
          after(number, one.made.memory->map(),
                [this, number](const auto& base) { finish_opening(number, base); });
        });
}

void gpu_imports::finish_opening(uint64_t number, const expected<std::byte*>& base) {
  auto ended = openings_.extract(number);
  auto& made = ended.mapped().made;
  buffer_key key{ended.mapped().buffer.descriptor().generation, made.home};
  if (base) {
    made.base = *base;
    made.buffers = 1;
    buffers_.emplace(key, mappings_.emplace(std::pair{made.home, made.begin}, made));
  } else {
    buffers_.emplace(key, fail(errc::unavailable, "{}", base.error().cause));
  }
  made = {};
  advance();
}

void gpu_imports::forget(uint64_t generation, const std::shared_ptr<const void>& receipt) {
  for (auto next = buffers_.lower_bound({generation, nullptr});
       next != buffers_.end() && next->first.first == generation; next = buffers_.erase(next))
    if (next->second && --(*next->second)->second.buffers == 0) {
      (*next->second)->second.memory->until_closed.push_back(receipt);
      mappings_.erase(*next->second);
    }
}

void gpu_imports::abort(transfer& work) {
  if (waiting_.remove_if([&](const waiter& one) { return one.work.get() == &work; }) > 0)
    work.end(aborted());
}

void gpu_imports::close(const error& reason) {
  buffers_.clear();
  mappings_.clear();
  until_closed_.reset();
  std::exchange(openings_, {}).clear();
  for (const auto& one : std::exchange(waiting_, {}))
    one.work->end(unexpected{reason}, next_step::retry);
}

bool answer_export_request(const backend_context& context,
                           const std::shared_ptr<control_connection>& control,
                           const control_message& request) {
  uint64_t number = 0;
  uint32_t id = 0;
  uint64_t generation = 0;
  uint64_t start = 0;
  if (!decode(request.payload, number, id, generation, start))
    return false;
  using exports = std::vector<cuda::exported>;
  auto* address = reinterpret_cast<std::byte*>(start);
  auto record = context.buffers.lend(id, generation, direction::read);
  bool is_inside = record && (*record)->home != nullptr && address >= (*record)->base() &&
                   address < (*record)->base() + (*record)->size();
  // A message carries one descriptor, so each allocation has a reply of its own.
  auto reply = [control, record, number](const expected<exports>& made) {
    if (!made)
      return control->send(control_type::export_reply,
                           encode(number, true, std::optional{made.error()}, cuda::exported{}));
    for (const auto& one : *made)
      control->send(control_type::export_reply,
                    encode(number, &one == &made->back(), std::optional<error>{}, one),
                    one.file ? std::move(*one.file) : unique_fd{});
  };
  (is_inside ? cuda::export_allocations({address, (*record)->memory->range.end})
             : future<exports>::of(refused(record ? errc::access : record.error(), {})))
      .on_done([loop = context.loop.shared_from_this(), reply](const expected<exports>& made) {
        loop->post([reply, made] { reply(made); });
      });
  return true;
}

} // namespace shardwire
