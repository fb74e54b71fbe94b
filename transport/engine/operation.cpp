#include "shardwire/transport/engine/operation.hpp"

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "shardwire/transport/tcp/frame.hpp"

namespace shardwire {
namespace {

constexpr int max_failures_per_backend = 3;

} // namespace

template <class T, class Step>
callback<T> operation::resume(leg waiting, const Step& step) {
  auto entry = waiting_.insert(waiting_.end(), std::move(waiting));
  return [weak = weak_from_this(), entry, step](const expected<T>& result) {
    auto self = weak.lock();
    if (!self || self->failure_)
      return;
    auto next = std::move(*entry);
    self->waiting_.erase(entry);
    step(std::move(next), result);
  };
}

void operation::continue_after(const future<void>& step, leg waiting,
                               const std::function<void(leg)>& next) {
  auto proceed = resume<void>(std::move(waiting), [this, next](leg&& same, const auto& outcome) {
    outcome ? next(std::move(same)) : fail_leg(same, outcome.error());
  });
  step.on_done([loop = core_.loop, proceed](const expected<void>& outcome) {
    loop->post([proceed, outcome] { proceed(outcome); });
  });
}

template <class... Ts>
void operation::ask_owner(leg about, service_request question,
                          const std::optional<error>& otherwise, const Ts&... more) {
  auto peer = about.peer();
  auto buffers = buffers_of(about.pieces);
  std::vector<buffer_name> names;
  names.reserve(buffers.size());
  for (const auto* buffer : buffers)
    names.push_back({buffer->id, buffer->generation});
  auto answered = [this, buffers, otherwise](const leg& same,
                                             const expected<service_reply>& reply) {
    if (!reply)
      fail_leg(same, reply.error());
    else if (reply->refusal != errc{})
      fail_leg(same, refused(reply->refusal, *buffers[reply->value % buffers.size()]).value());
    else if (otherwise)
      fail_leg(same, *otherwise);
    else
      finish_if_quiet();
  };
  core_.routes->call(
      peer, {question, encode(names, more...), resume<service_reply>(std::move(about), answered),
             [weak = weak_from_this()] {
               auto self = weak.lock();
               return self && !self->failure_;
             }});
}

future<transfer_report> operation::post(engine_core& core, std::shared_ptr<batch::content> work,
                                        const transfer_options& options, bool is_part) {
  auto pending = std::make_shared<operation>(core, std::move(work), is_part);
  // On the caller's thread, whose own stream it may be.
  if (!is_part && !pending->batch_->homes.empty())
    pending->awaited_.push_back(cuda::work_queued_on(options.stream, pending->batch_->homes));
  if (options.ready)
    pending->awaited_.push_back(*options.ready);
  pending->result_.on_cancel(
      [loop = core.loop, weak = std::weak_ptr{pending}](const error& reason) {
        loop->post([weak, reason] {
          if (auto live = weak.lock())
            live->abort(reason);
        });
      });
  auto result = pending->result_.get_future();
  core.loop->post([pending = std::move(pending), options] { pending->start(options); });
  return result;
}

void operation::start(const transfer_options& options) {
  auto self = shared_from_this();
  core_.operations[this] = self;
  ++batch_->posts_running;
  if ((progress_ = options.progress))
    ++progress_->running;
  if (core_.closing)
    return abort({errc::cancelled, "the runtime has ended"});
  if (options.notification && batch_->way != direction::write)
    return abort({errc::invalid_argument,
                  "only a write can notify its owner; do not ask for a notification with a read"});
  notification_ = options.notification;
  auto timeout = options.timeout.value_or(core_.options.timeout);
  deadline_ = timer{*core_.loop, timeout, [this, timeout] { abort(detail::timed_out(timeout)); }};
  begin_when_ready();
}

bool operation::involves(uint64_t incarnation) const {
  return std::ranges::any_of(batch_->by_peer, [&](const auto& pieces) {
    return pieces.front()->remote.owner().incarnation == incarnation;
  });
}

void operation::begin_when_ready() {
  if (awaited_.empty())
    return begin();
  auto next = std::move(awaited_.back());
  awaited_.pop_back();
  next.on_done([weak = weak_from_this(), loop = core_.loop](const expected<void>& ready) {
    loop->post([weak, ready] {
      if (auto live = weak.lock(); live && !live->failure_)
        ready ? live->begin_when_ready() : live->abort(ready.error());
    });
  });
}

void operation::begin() {
  auto self = shared_from_this();
  has_begun_ = true;
  last_old_region_ = core_.segments->last_region();
  for (const auto& pieces : batch_->by_peer)
    if (pieces.front()->remote.owner().incarnation == core_.door.self().incarnation)
      for (const auto* piece : pieces)
        if (overlaps_itself(*piece))
          return abort(
              {errc::invalid_argument,
               "source and destination overlap; copy the source to a temporary tensor first",
               {},
               piece->buffer().name});
  auto& memos = batch_->memos;
  for (auto i = memos.size(); i < batch_->by_peer.size(); ++i)
    memos.push_back({batch_->by_peer[i].size()});
  for (size_t i = 0; !failure_ && i < batch_->by_peer.size(); ++i) {
    const auto& pieces = batch_->by_peer[i];
    bool is_plain_read = batch_->way == direction::read && batch_->homes.empty() &&
                         !pieces.front()->buffer().is_on_gpu();
    route({.pieces = pieces, .memo = is_plain_read ? &memos[i] : nullptr});
  }
  finish_if_quiet();
}

bool operation::overlaps_itself(const transfer_piece& piece) const {
  const auto& buffer = piece.buffer();
  if (piece.pattern.run == 0)
    return false;
  auto record = core_.buffers->lend(buffer.id, buffer.generation, direction::read);
  auto there = *piece.remote.geometry().hull();
  auto here = *piece.local.geometry.hull();
  return record && (*record)->base() + there.begin < piece.local.base + here.end &&
         piece.local.base + here.begin < (*record)->base() + there.end;
}

void operation::route(leg next) {
  if (failure_)
    return;
  auto peer = next.peer();
  auto backend = next.backend;
  bool is_on_gpu = next.pieces.front()->buffer().is_on_gpu();
  if (backend == core_.backends.size())
    return is_on_gpu ? stage(std::move(next), true) : fail_leg(next, next.passed_over);
  auto has_route = [name = core_.backends[backend]->name()](const transfer_piece* piece) {
    return piece->buffer().route(name) != nullptr;
  };
  if (is_on_gpu && std::none_of(next.pieces.begin(), next.pieces.end(), has_route))
    return pass_over(std::move(next), {errc::unavailable, "its owner has not registered it"});
  if (core_.backends[backend]->name() == tcp_name)
    if (auto allowed = core_.fallback.check(peer, next.why_no_rdma); !allowed)
      return fail_leg(next, allowed.error());
  core_.routes->with_channel(
      peer, backend,
      resume<std::shared_ptr<channel>>(std::move(next), [this](leg&& same, const auto& path) {
        if (path)
          use_channel(std::move(same), *path);
        else if (path.error().code == errc::unavailable)
          pass_over(std::move(same), path.error());
        else
          fail_leg(same, path.error());
      }));
}

void operation::pass_over(leg next, error reason) {
  auto name = core_.backends[next.backend]->name();
  if (auto way = core_.backends[next.backend]->gpu_route();
      !way.empty() && next.pieces.front()->buffer().is_on_gpu() &&
      (name != "local" || next.peer().incarnation == core_.door.self().incarnation))
    core_.gpu->note_refusal(std::string{way}, reason.cause);
  if (is_rdma(name) && next.why_no_rdma.empty())
    next.why_no_rdma = fmt::format("{}: {}", name, reason.cause);
  reason.cause = fmt::format("cannot use {}: {}{}", name, reason.cause,
                             reason.code == errc::unavailable
                                 ? "; let both sides choose with SHARDWIRE_TRANSPORT=auto"
                                 : "");
  route({std::move(next.pieces), next.backend + 1, 0, std::move(reason),
         std::move(next.why_no_rdma), false, next.memo});
}

void operation::fence_then_route(leg next) {
  auto peer = next.peer();
  core_.routes->fence(peer, resume<void>(std::move(next), [this](leg&& same, const auto& fenced) {
                        // The request may have taken the very link that failed, and a second dial
                        // finds another.
                        if (fenced || (fenced.error().code == errc::peer_lost &&
                                       ++same.failures < max_failures_per_backend))
                          route(std::move(same));
                        else
                          fail_leg(same, fenced.error());
                      }));
}

void operation::use_channel(leg next, const std::shared_ptr<channel>& path) {
  if (batch_->way == direction::write && core_.routes->needs_fence(next.peer()))
    return fence_then_route(std::move(next));
  const auto& chosen = *core_.backends[next.backend];
  if (chosen.needs_local_registration() && check_gpu_pins_then_route(next))
    return;
  if (chosen.needs_local_registration() && !pin_from_cache(next))
    return register_then_route(std::move(next));
  if (chosen.needs_local_registration())
    next.memo = nullptr;
  if (next.is_whole_group() && next.memo->path.lock() == path)
    return launch(std::move(next), path);

  auto rest = next;
  rest.pieces.clear();
  auto to_stage = rest;
  std::erase_if(next.pieces, [&](transfer_piece* piece) {
    auto is_direct = can_move(*piece, next.backend, *path);
    if (!is_direct)
      rest.passed_over = is_direct.error();
    if (!is_direct.value_or(false))
      (is_direct ? to_stage : rest).pieces.push_back(piece);
    return !is_direct.value_or(false);
  });
  if (next.is_whole_group())
    *next.memo = {next.pieces.size(), path};
  if (!next.pieces.empty())
    launch(std::move(next), path);
  if (!to_stage.pieces.empty())
    stage(std::move(to_stage), false);
  if (auto reason = rest.passed_over; !rest.pieces.empty())
    pass_over(std::move(rest), std::move(reason));
}

expected<bool> operation::can_move(const transfer_piece& piece, size_t backend,
                                   const channel& path) const {
  const auto& chosen = *core_.backends[backend];
  if (piece.is_cast() && chosen.name() != "shm")
    return fail(errc::unavailable, "it was planned as a cast from mapped memory");
  if (batch_->way == direction::write)
    SHARDWIRE_CHECK(path.can_write());
  const auto* way = piece.buffer().route(chosen.name());
  if (way == nullptr)
    return fail(errc::unavailable, "its owner could not register it (see `ulimit -l`)");
  SHARDWIRE_CHECK(piece.buffer().is_on_gpu() ? path.reaches_gpu(piece, *way) : path.reaches(*way));
  if (!chosen.needs_local_registration())
    return piece.home == nullptr || piece.buffer().is_on_gpu();
  auto usable =
      piece.pinned->usable_by(backend, batch_->way == direction::read ? access_rights::read_write
                                                                      : access_rights::read_only);
  if (!usable && piece.home == nullptr)
    return unexpected{usable.error()};
  return usable.has_value();
}

void operation::launch(leg next, const std::shared_ptr<channel>& path) {
  auto entry = running_.insert(running_.end(), {nullptr, path, std::move(next)});
  // Through the loop, so that a channel is never entered again while it is ending a transfer.
  auto ended = [this, entry](const expected<void>& outcome, next_step step) {
    core_.loop->post([entry, outcome, step, self = shared_from_this()] {
      self->transfer_ended(entry, outcome, step);
    });
  };
  const auto& origin = entry->origin;
  auto work = std::make_shared<transfer>(batch_->way, origin.pieces,
                                         core_.bytes_by_backend[origin.backend], ended);
  if (batch_->way == direction::read && core_.backends[origin.backend]->needs_local_registration())
    entry->probe = {origin.pieces, last_old_region_};
  auto where = path->where();
  if (where.transport == tcp_name)
    core_.fallback.note_transfer(origin.peer(), origin.why_no_rdma);
  work->backend = origin.backend;
  work->memo = origin.is_whole_group() ? &origin.memo->of_channel : nullptr;
  work->chunk_bytes = where.chunk_bytes;
  work->parallelism = where.parallelism;
  if (progress_)
    work->progress = {progress_, &progress_->bytes};
  path->start(entry->work = std::move(work));
}

void operation::register_then_route(leg next) {
  std::vector<transfer_piece*> missing;
  std::vector<view> views;
  for (auto* piece : next.pieces)
    if (!piece->pinned) {
      missing.push_back(piece);
      views.push_back(piece->local);
    }
  auto proceed =
      resume<pin_list>(std::move(next), [this, missing, start = now()](leg same, const auto& pins) {
        trace(same, "register", start);
        if (!pins)
          return pass_over(std::move(same), pins.error());
        for (size_t i = 0; i < missing.size(); ++i)
          if (!missing[i]->pinned) // Another posting of the batch may be using its own by now.
            missing[i]->pinned = (*pins)[i];
        route(std::move(same));
      });
  core_.registrar(std::move(views)).on_done([loop = core_.loop, proceed](const auto& pins) {
    loop->post([proceed, pins] { proceed(pins); });
  });
}

void operation::transfer_ended(std::list<running>::iterator entry, const expected<void>& outcome,
                               next_step next) {
  auto origin = std::move(entry->origin);
  if (auto bytes = entry->work->bytes_moved(); bytes > 0) {
    report_.wire_bytes += bytes;
    report_.bytes_by_transport[std::string{core_.backends[origin.backend]->name()}] += bytes;
  }
  report_.requests += entry->work->requests_made();
  if (is_traced())
    trace(origin, std::string{core_.backends[origin.backend]->name()}, entry->started,
          {{"bytes", std::to_string(entry->work->bytes_moved())},
           {"requests", std::to_string(entry->work->requests_made())},
           {"outcome", outcome ? "ok" : outcome.error().cause}});
  auto probe = std::move(entry->probe);
  running_.erase(entry);
  if (!outcome && origin.memo != nullptr)
    origin.memo->path.reset();
  if (!outcome)
    probe.undo();
  else if (auto found = probe.check(origin.pieces); !found.pieces.empty() && !failure_)
    return read_again(std::move(origin), found);
  if (outcome)
    return finish_leg(std::move(origin));
  if (failure_)
    return finish_if_quiet();
  if (next == next_step::reroute)
    return route(std::move(origin));
  if (next == next_step::give_up)
    return fail_leg(origin, outcome.error());
  if (next == next_step::diagnose)
    return ask_owner(std::move(origin), service_request::check, outcome.error());
  // Dialling again also tells a dead peer from a restarted one.
  ++core_.retries;
  if (next != next_step::retry || ++origin.failures < max_failures_per_backend)
    return route(std::move(origin));
  core_.routes->note_failover(origin.peer(), origin.backend, outcome.error());
  pass_over(std::move(origin), outcome.error());
}

void operation::trace(const leg& about, std::string name, moment start,
                      timeline::details more) const {
  if (is_traced())
    progress_->trace->add("transfers: " + to_string(about.peer()), std::move(name), start,
                          std::move(more));
}

void operation::notify_owners(uint64_t tag) {
  for (size_t i = 0; !failure_ && i < batch_->by_peer.size(); ++i)
    ask_owner({batch_->by_peer[i]}, service_request::notify, std::nullopt, tag);
}

void operation::fail_leg(const leg& failed, error reason) {
  if (failure_)
    return;
  reason.peer = to_string(failed.peer());
  if (reason.tensor.empty())
    reason.tensor = failed.pieces.front()->buffer().name;
  abort(std::move(reason));
}

void operation::fail_overdue(error reason) {
  if (!has_begun_)
    reason.cause = "the transfer still waited for its stream or `ready`: " + reason.cause;
  fail_leg(!running_.empty()   ? running_.front().origin
           : !staged_.empty()  ? staged_.front().origin
           : !waiting_.empty() ? waiting_.front()
                               : leg{batch_->by_peer.front()},
           std::move(reason));
}

void operation::abort(error reason) {
  if (failure_ || !batch_)
    return;
  if (reason.code == errc::deadline && reason.peer.empty() && !batch_->by_peer.empty())
    return fail_overdue(std::move(reason));
  auto self = shared_from_this();
  failure_ = std::move(reason);
  for (const auto& one : running_)
    one.work->abandoned = true;
  for (const auto& one : running_)
    one.path->abort(*one.work);
  for (const auto& one : staged_)
    one.result.cancel(*failure_);
  // Later, because callers further up may still be using the batch.
  core_.loop->post([self] { self->finish_if_quiet(); });
}

void operation::finish_if_quiet() {
  if (!batch_ || !running_.empty() || !staged_.empty() || (!failure_ && !waiting_.empty()))
    return;
  if (auto tag = std::exchange(notification_, std::nullopt);
      tag && !failure_ && !batch_->by_peer.empty())
    return notify_owners(*tag);
  auto self = shared_from_this();
  report_.useful_bytes = batch_->bytes;
  deadline_ = {};
  --batch_->posts_running;
  if (progress_)
    --progress_->running;
  own_pieces_.clear();
  batch_.reset(); // Before the result, so that the caller finds its memory released.
  core_.operations.erase(this);
  if (failure_ && failure_->code != errc::cancelled && !is_part_)
    ++core_.failed_transfers;
  result_.set(failure_ ? expected<transfer_report>{unexpected{*failure_}} : std::move(report_));
  if (core_.operations.empty() && core_.on_idle)
    std::exchange(core_.on_idle, {})();
}

} // namespace shardwire
