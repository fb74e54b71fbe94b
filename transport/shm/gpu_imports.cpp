#include "shardwire/transport/shm/gpu_imports.hpp"

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/shm/shm_channel.hpp"

namespace shardwire {
namespace {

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
    if (cuda::allocation_at(own).value_or(cuda::allocation{}).home == piece.home)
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
    auto& [work, ready, bases] = *next;
    while (bases.size() < work->pieces.size()) {
      const auto& piece = *work->pieces[bases.size()];
      if (auto base = look_up(piece)) {
        bases.push_back(*base);
        continue;
      }
      if (!opening_) {
        opening_ = std::make_shared<opening>();
        opening_->buffer = piece.remote;
        opening_->grants = work->held;
        opening_->made.home = piece.home;
        opening_->made.keys = allocation_keys(piece.buffer());
        opening_->made.memory = cuda::imported::begin(piece.home);
        opening_->made.memory->until_closed.push_back(until_closed_);
        ask_for_next();
      }
      break;
    }
    if (auto current = next++; bases.size() == work->pieces.size())
      done.splice(done.end(), waiting_, current);
  }
  for (const auto& [work, ready, bases] : done) {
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

void gpu_imports::ask_for_next() {
  const auto& buffer = opening_->buffer.descriptor();
  is_asking_ = true;
  control_->send(
      control_type::export_request,
      encode(buffer.id, buffer.generation, std::max(opening_->made.end, address_of(buffer))));
}

template <class T, class Next>
void gpu_imports::after(const future<T>& step, Next next) {
  step.on_done([self = shared_from_this(), loop = context_.loop.shared_from_this(),
                next](const expected<T>& result) {
    loop->post([self, next, result] {
      if (self->opening_)
        result ? next(result) : self->finish_opening(unexpected{result.error()});
    });
  });
}

bool gpu_imports::receive(control_message& message) {
  std::optional<error> failure;
  cuda::exported next;
  if (!std::exchange(is_asking_, false) || !decode(message.payload, failure, next))
    return false;
  if (failure) {
    finish_opening(unexpected{*failure});
    return true;
  }
  auto& made = opening_->made;
  if (next.size < 1 || (made.end != 0 && next.address != made.end))
    return false;
  made.last_begin = next.address;
  made.end = next.address + next.size;
  if (made.first_end == 0) {
    made.begin = made.last_begin;
    made.first_end = made.end;
  }
  next.file = std::make_shared<unique_fd>(std::move(message.file));
  after(made.memory->add(std::move(next)), [this](const auto&) {
    const auto& buffer = opening_->buffer.descriptor();
    if (opening_->made.end < address_of(buffer) + buffer.size)
      ask_for_next();
    else
      after(opening_->made.memory->map(), [this](const auto& base) { finish_opening(base); });
  });
  return true;
}

void gpu_imports::finish_opening(const expected<std::byte*>& base) {
  auto ended = std::exchange(opening_, nullptr);
  auto& made = ended->made;
  buffer_key key{ended->buffer.descriptor().generation, made.home};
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
  std::exchange(opening_, nullptr).reset();
  for (const auto& one : std::exchange(waiting_, {}))
    one.work->end(unexpected{reason}, next_step::retry);
}

bool answer_export_request(const backend_context& context,
                           const std::shared_ptr<control_connection>& control,
                           const control_message& request) {
  uint32_t id = 0;
  uint64_t generation = 0;
  uint64_t number = 0;
  if (!decode(request.payload, id, generation, number))
    return false;
  auto* address = reinterpret_cast<std::byte*>(number);
  auto record = context.buffers.lend(id, generation, direction::read);
  bool is_inside = record && (*record)->home != nullptr && address >= (*record)->base() &&
                   address < (*record)->base() + (*record)->size();
  (is_inside ? cuda::export_allocation(address)
             : future<cuda::exported>::of(refused(record ? errc::access : record.error(), {})))
      .on_done([loop = context.loop.shared_from_this(), control, record](const auto& made) {
        loop->post([control, record, made] {
          control->send(control_type::export_reply,
                        encode(made ? std::nullopt : std::optional{made.error()},
                               made.value_or(cuda::exported{})),
                        made && made->file ? std::move(*made->file) : unique_fd{});
        });
      });
  return true;
}

} // namespace shardwire
