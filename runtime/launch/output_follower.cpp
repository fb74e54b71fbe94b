#include "shardwire/runtime/launch/output_follower.hpp"

#include "shardwire/net/auth/token.hpp"
#include "shardwire/runtime/calls/liveness.hpp"
#include "shardwire/runtime/launch/line_folder.hpp"

namespace shardwire {

using namespace std::chrono_literals;

struct output_follower::state : std::enable_shared_from_this<state> {
  void ask(const peer_id& keeper, int64_t next) {
    calls->ask(keeper, keeper_service, "output", {{"follower", id}, {"next", next}})
        .on_done([self = shared_from_this(), keeper, next](const auto& said) {
          auto page = said.and_then(value_as<output_page>);
          std::lock_guard lock{self->mutex};
          if (page) {
            std::move(page->lines.begin(), page->lines.end(), std::back_inserter(self->lines));
            self->due.emplace_back(keeper, page->next);
          } else if (page.error().code == errc::deadline ||
                     (page.error().code == errc::peer_lost && !page.error().is_peer_gone)) {
            self->calls->retry_later([=] { self->ask(keeper, next); });
          } else {
            --self->keepers;
          }
          self->changed.notify_all();
        });
  }

  /// Asks for more only when the handler is near to catching up.
  void run() {
    std::chrono::steady_clock::time_point fold_until;
    std::vector<rank_line> batch;
    size_t bytes = 0;
    for (bool is_last = false; !is_last;) {
      std::unique_lock lock{mutex};
      auto has_news = [this] { return is_closing || !lines.empty() || !due.empty(); };
      if (!batch.empty()) {
        changed.wait_until(lock, fold_until, has_news);
      } else {
        changed.wait(lock, has_news);
        fold_until = std::chrono::steady_clock::now() + 100ms;
      }
      is_last = is_closing;
      for (auto& line : std::exchange(lines, {}))
        bytes += batch.emplace_back(std::move(line)).text.size() + sizeof line;
      auto asking = std::exchange(due, {});
      lock.unlock();
      if (is_last || !folds || bytes > 1 << 20 || std::chrono::steady_clock::now() >= fold_until) {
        hand_over(std::exchange(batch, {}));
        bytes = 0;
      }
      for (const auto& [keeper, next] : is_last ? decltype(asking){} : asking)
        ask(keeper, next);
    }
    finished.set({});
  }

  void hand_over(const std::vector<rank_line>& batch) {
    std::vector<output_line> shown;
    if (folds)
      shown = fold_lines(batch);
    else
      std::transform(batch.begin(), batch.end(), std::back_inserter(shown), unfolded);
    for (size_t i = 0; handler && i < shown.size() && !is_abandoned; ++i, ++handed)
      handler(shown[i]);
  }

  std::shared_ptr<rpc_endpoint> calls;
  output_handler handler;
  bool folds = true;
  uint64_t id = 0;
  promise<void> finished;
  std::atomic<int64_t> handed = 0;
  std::atomic<bool> is_abandoned = false;
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<rank_line> lines;
  std::vector<std::pair<peer_id, int64_t>> due;
  int64_t keepers = 0;
  bool is_closing = false;
};

output_follower::output_follower(std::shared_ptr<rpc_endpoint> calls, output_handler handler,
                                 bool folds)
    : state_(std::make_shared<state>()) {
  state_->calls = std::move(calls);
  state_->handler = std::move(handler);
  state_->folds = folds;
  thread_ = std::thread{[own = state_] { own->run(); }};
}

void output_follower::follow(const std::vector<peer_id>& keepers, int64_t first) {
  {
    std::lock_guard lock{state_->mutex};
    state_->id = first < 0 ? random_id() : 0;
    state_->keepers += std::ssize(keepers);
  }
  for (const auto& keeper : keepers)
    state_->ask(keeper, first);
}

void output_follower::add(rank_line line) {
  std::lock_guard lock{state_->mutex};
  state_->lines.push_back(std::move(line));
  state_->changed.notify_all();
}

bool output_follower::is_over() const {
  std::lock_guard lock{state_->mutex};
  return state_->keepers == 0;
}

future<void> output_follower::drain() {
  std::lock_guard lock{state_->mutex};
  state_->is_closing = true;
  state_->changed.notify_all();
  return state_->finished.get_future();
}

void output_follower::finish_closing() {
  if (!thread_.joinable())
    return;
  auto finished = drain();
  for (int64_t seen = -1;
       !finished.done() && std::exchange(seen, state_->handed) != state_->handed;)
    finished.wait_for(2s);
  state_->is_abandoned = true;
  finished.done() ? thread_.join() : thread_.detach();
}

} // namespace shardwire
