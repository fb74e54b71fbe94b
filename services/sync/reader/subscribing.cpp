#include "shardwire/services/sync/reader/subscribing.hpp"

namespace shardwire::sync {

void subscribing::add(call next) {
  if (!next.ready.done())
    next.ready = own_.box.watch(next.ready);
  calls_.push_back({std::move(next), nullptr, stopped_});
}

void subscribing::cancel(uint64_t number, const error& reason) {
  for (auto& one : calls_)
    if (one.asked.number == number)
      one.cancelled = one.cancelled.value_or(reason);
}

void subscribing::add_figures(sync_figures& sums) const {
  sums.leases += own_.relay.status().leases;
  sums.failed_pulls += own_.failed_pulls;
  if (own_.held.version != no_version)
    sums.held.push_back(own_.held.version);
}

void subscribing::stop(const error& reason) {
  stopped_ = reason;
  for (auto& one : calls_)
    one.cancelled = one.cancelled.value_or(reason);
}

void subscribing::advance() {
  own_.relay.advance();
  bool is_free = true;
  for (auto one = calls_.begin(); one != calls_.end();) {
    if (advance(*one, is_free || !one->asked.takes_turns)) {
      one = calls_.erase(one);
    } else {
      is_free = is_free && !one->asked.takes_turns;
      ++one;
    }
  }
  if (stopped_) // The weights are the application's again.
    own_.relay.withdraw_all();
}

bool subscribing::advance(open_call& one, bool is_its_turn) {
  auto& [asked, running, cancelled] = one;
  if (!cancelled && asked.ready.done() && !asked.ready.get())
    cancelled = asked.ready.get().error();
  if (!running && is_its_turn && !cancelled && asked.ready.done())
    running = asked.start(own_, asked.result);
  if (running) {
    if (cancelled)
      running->abort(*cancelled);
    return running->advance();
  }
  if (!cancelled && asked.limit && own_.box.is_due(asked.limit->deadline))
    cancelled =
        too_late({{},
                  is_its_turn ? "its stream is still busy; allow more time"
                              : "an earlier call is still under way; wait for it, or cancel it"},
                 asked.limit->timeout);
  if (cancelled)
    asked.result.set(unexpected{*cancelled});
  return cancelled.has_value();
}

} // namespace shardwire::sync
