#include "shardwire/services/store/client.hpp"

#include <unistd.h>

#include <fstream>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/base/system/forks.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/base/async/tasks.hpp"

namespace shardwire::storage {
namespace {

/// Where the kernel does not tell, it is when this was first asked for.
struct process_start {
  process_start() {
    constexpr size_t start_time_field = 20; // Counted from the end of the program's name.
    std::string status;
    std::getline(std::ifstream{"/proc/self/stat"}, status);
    auto fields = split(std::string_view{status}.substr(status.rfind(')') + 1), ' ');
    auto ticks =
        fields.size() > start_time_field ? parse_integer(fields[start_time_field]).value_or(0) : 0;
    timespec uptime{};
    if (ticks <= 0 || ::clock_gettime(CLOCK_BOOTTIME, &uptime) != 0)
      return;
    // Rounded up, so that nothing from before the start passes for later.
    auto start = (ticks + 1) * (duration{std::chrono::seconds{1}} / ::sysconf(_SC_CLK_TCK));
    when -= std::chrono::seconds{uptime.tv_sec} + duration{uptime.tv_nsec} - start;
  }

  moment when = now();
};

} // namespace

client::client(mailbox& own, std::vector<place> all)
    : box(own), lines(own), places(std::move(all)), id(random_id()) {}

duration client::age_in_run(const std::string& chosen_name) {
  auto began = chosen_name.empty() ? of_this_process<process_start>().when
                                   : named_runs_.try_emplace(chosen_name, now()).first->second;
  return now() - began;
}

void client::start(const std::shared_ptr<store_operation>& one, std::optional<duration> timeout) {
  auto& core = box.transfers().core();
  auto limit = bounded_wait(timeout.value_or(core.options.timeout));
  if (stopped_)
    return one->abort(*stopped_);
  operations_.insert(one);
  core.with_deadline(one->ended(), limit);
  one->start(*this, limit);
}

std::function<void(std::function<void()>)> client::poster() {
  return [weak = std::weak_ptr{posted_}, wake = box.waker()](std::function<void()> work) {
    auto posted = weak.lock();
    if (!posted)
      return;
    std::unique_lock lock{posted->mutex};
    posted->tasks.push_back(std::move(work));
    bool is_first = posted->tasks.size() == 1;
    lock.unlock();
    if (is_first)
      wake();
  };
}

void client::advance() {
  std::unique_lock lock{posted_->mutex};
  auto tasks = std::exchange(posted_->tasks, {});
  lock.unlock();
  for (const auto& one : tasks)
    one();
  if (stopped_ && box.is_due(leave_by_))
    homes_with_shares.clear();
  lines.flush();
}

void client::stop(const error& reason) {
  stopped_ = reason;
  leave_by_ = now() + std::chrono::seconds{2};
  for (const auto& one : decltype(operations_){operations_})
    one->abort(reason);
  if (!withdraws_at_end)
    homes_with_shares.clear();
  for (auto home : homes_with_shares)
    lines.ask(places[home].volume, withdraw{id},
              [this, home](const auto&) { homes_with_shares.erase(home); });
}

bool client::is_quiet() const {
  return operations_.empty() && homes_with_shares.empty();
}

void store_operation::transfer_list::add(const place& where, transfer_item item) {
  auto& [volume, items] = by_volume[where.number];
  if (items.empty())
    volume = where;
  items.push_back(std::move(item));
}

void store_operation::start(client& runner, duration timeout) {
  runner_ = &runner;
  timeout_ = timeout;
  if (home().volume.is_lost())
    return finish(fail(errc::peer_lost,
                       "volume {} was lost before the store was opened; respawn its process, and "
                       "open the store again",
                       volume_));
  begin();
}

void store_operation::abort(const error& reason) {
  if (is_over_ || aborted_)
    return;
  aborted_ = reason;
  if (under_way_.empty())
    return finish(unexpected{
        runner_ != nullptr && reason.code == errc::deadline ? at_volume(home(), reason) : reason});
  for (const auto& one : under_way_)
    one.cancel(reason);
}

void store_operation::finish(expected<void> outcome) {
  if (std::exchange(is_over_, true))
    return;
  auto self = shared_from_this();
  if (runner_ != nullptr) {
    end(outcome);
    runner_->forget(self);
  }
  if (!outcome && outcome.error().tensor.empty())
    outcome.error().tensor = key_;
  else if (!outcome && outcome.error().tensor != key_)
    outcome.error().cause += " (key '" + key_ + "')";
  result_.set(std::move(outcome));
}

void store_operation::after(std::vector<future<void>> work, step next) {
  auto all = when_all(work);
  if (all.done())
    return next(all.get());
  under_way_ = std::move(work);
  all.on_done([weak = weak_from_this(), post = runner_->poster(),
               next = std::move(next)](const expected<void>& outcome) {
    post([=] {
      auto self = weak.lock();
      self->under_way_.clear();
      if (self->aborted_)
        self->finish(outcome ? unexpected{*self->aborted_} : outcome);
      else
        next(outcome);
    });
  });
}

void store_operation::transfer(direction way, const transfer_list& items, step next) {
  auto& mover = runner_->box.transfers();
  transfer_options options{.timeout = timeout_, .stream = gpu_stream::none()};
  std::vector<future<void>> work;
  for (const auto& [number, entry] : items.by_volume) {
    const auto& [where, list] = entry;
    auto moving = way == direction::read ? mover.read(list, options) : mover.write(list, options);
    promise<void> named;
    named.on_cancel(moving.weak_cancel());
    moving.on_done([named, where = where](const expected<transfer_report>& outcome) {
      named.set(outcome ? expected<void>{} : unexpected{at_volume(where, outcome.error())});
    });
    work.push_back(named.get_future());
  }
  after(std::move(work), std::move(next));
}

} // namespace shardwire::storage
