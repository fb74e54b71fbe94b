#include "shardwire/services/sync/reader/lease.hpp"

#include <atomic>

#include "shardwire/base/system/forks.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire::sync {

namespace {

/// Unique among the readers of a source, and cheaper than a random number each.
uint64_t next_ticket() {
  struct counter {
    std::atomic<uint64_t> last = random_id() >> 1;
  };
  return ++of_this_process<counter>().last;
}

} // namespace

lease::lease(std::shared_ptr<source> to, task changed)
    : to_(std::move(to)), changed_(std::move(changed)), id_(next_ticket()) {
  to_->leases_[id_] = this;
  if (!to_->client_)
    failure = to_->blame(
        {errc::peer_lost, "the connection to the source was lost; check that it is still running"});
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory throws here.
lease::~lease() {
  changed_ = [] {};
  static const error released{errc::cancelled, "the lease was released"};
  if (!is_confirmed)
    give_up(released);
  work_.cancel(released);
  to_->leases_.erase(id_);
}

void lease::ask_for(want wanted) {
  is_wanted_ = needs_release_ = true;
  auto asked = now(); // Before the request leaves, or the source could seem to answer in the past.
  ask(std::move(wanted)).on_done([this, asked](const expected<grant>& said) {
    if (!said) {
      needs_release_ = false;
      return fail(to_->blame(said.error()));
    }
    to_->learn(asked, said->life);
    needs_release_ = said->is_leased;
    granted = *said;
    changed_();
  });
}

void lease::report(group_progress said) {
  needs_release_ = true;
  if (said.is_first)
    to_->group_asked_ = to_->group_asked_.value_or(now());
  said.ticket = id_;
  if (!failure)
    to_->client_->send(std::move(said));
}

void lease::note_answer(bool confirms) {
  last_heard = now();
  is_confirmed = is_confirmed || confirms;
  to_->group_asked_.reset();
}

void lease::renew_after(moment progress) {
  if (!is_confirmed && now() - progress < to_->about().lease_term / 2)
    ask(renew{});
}

void lease::give_up(const error& reason) {
  if (needs_release_ && !failure && !is_confirmed)
    to_->client_->send(release{id_, has_cut_reads});
  fail(to_->blame(reason));
}

void lease::fail(const error& reason) {
  if (failure || is_confirmed)
    return;
  failure = reason;
  work_.cancel(reason);
  changed_();
}

} // namespace shardwire::sync
