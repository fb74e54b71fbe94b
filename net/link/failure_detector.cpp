#include "shardwire/net/link/failure_detector.hpp"

#include <utility>

#include "shardwire/base/fail.hpp"

namespace shardwire {

namespace {

constexpr int ticks_until_frozen = 10;

} // namespace

void failure_detector::start(task ping, std::function<void(const error&)> frozen) {
  ping_ = std::move(ping);
  frozen_ = std::move(frozen);
  silent_ticks_ = 0;
  is_ticking_ = watchers_ > 0;
  if (is_ticking_ || watchers_ > 0)
    wait_for_tick();
}

void failure_detector::stop() {
  ping_ = {};
  frozen_ = {};
  ticker_ = {};
}

std::shared_ptr<void> failure_detector::watch() {
  ++watchers_;
  auto self = shared_from_this();
  if (!is_ticking_.exchange(true))
    loop_->post([self] { self->wait_for_tick(); });
  return {this, [self](const void*) { --self->watchers_; }};
}

void failure_detector::wait_for_tick() {
  if (frozen_)
    ticker_ = {*loop_, frozen_after_ / ticks_until_frozen, [this] { tick(); }};
}

void failure_detector::tick() {
  is_ticking_ = false; // First, so that a watcher who comes now is not missed.
  if (watchers_ == 0) {
    silent_ticks_ = 0;
    return;
  }
  is_ticking_ = true;
  wait_for_tick();
  if (++silent_ticks_ == 2)
    ping_();
  if (silent_ticks_ <= ticks_until_frozen)
    return;
  silent_ticks_ = 0;
  auto report = frozen_; // A copy, since it may stop this detector.
  report(make_failure(errc::deadline,
                      "it is frozen: no ping was answered for {:g} s; check that it is not stopped "
                      "or swapping, or raise the setting frozen_after",
                      std::chrono::duration<double>{frozen_after_}.count()));
}

future<bool> prove_death(gateway& connections, peer_id peer) {
  // The port of a dying process may accept one more connection, and then reset it.
  for (int pause : {20, 40, 80, 0}) {
    promise<void> dialled;
    connections.dial(peer, probe_purpose, [dialled](const expected<connection>& made) {
      dialled.set(made.map([](const connection&) {}));
    });
    SHARDWIRE_AWAIT(outcome, dialled.get_future());
    if (outcome || outcome.error().is_peer_gone)
      co_return !outcome;
    SHARDWIRE_CO_CHECK(sleep_for(std::chrono::milliseconds{pause}));
  }
  co_return false;
}

} // namespace shardwire
