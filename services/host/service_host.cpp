#include "shardwire/services/host/service_host.hpp"

#include "shardwire/actors/remote/links.hpp"
#include "shardwire/actors/spawn.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {
namespace {

void add_to(sync_figures& sums, const sync_figures& own) {
  sums.leases += own.leases;
  sums.revoked_leases += own.revoked_leases;
  sums.failed_pulls += own.failed_pulls;
  sums.offered.insert(sums.offered.end(), own.offered.begin(), own.offered.end());
  sums.held.insert(sums.held.end(), own.held.begin(), own.held.end());
  sums.parties.insert(sums.parties.end(), own.parties.begin(), own.parties.end());
}

} // namespace

expected<std::shared_ptr<service_ref>> service_host::spawn(const std::vector<std::string>& names,
                                                           service_actor::maker make) {
  auto ref = std::make_shared<service_ref>(transfers_->core().loop);
  {
    std::lock_guard lock{ref->mutex_};
    SHARDWIRE_TRY(actor,
                  spawn_detached<service_actor>(
                      system_, service_actor::parts{transfers_, peers_, ref, std::move(make)}));
    ref->actor_ = actor;
    for (const auto& name : names)
      peers_->name_actor(name, actor);
  }
  std::lock_guard lock{mutex_};
  if (services_.size() == services_.capacity())
    std::erase_if(services_, [](const auto& one) { return one.expired(); });
  services_.push_back(ref);
  return ref;
}

future<sync_figures> service_host::figures() {
  struct tally {
    ~tally() { result.set(std::move(sums)); } // When every actor has run its task, or dropped it.

    std::mutex mutex;
    sync_figures sums;
    promise<sync_figures> result;
  };
  auto shared = std::make_shared<tally>();
  std::unique_lock lock{mutex_};
  auto all = services_;
  lock.unlock();
  for (const auto& weak : all)
    if (auto one = weak.lock())
      one->visit<service>([shared](service& self) {
        self.figures().on_done([shared](const expected<sync_figures>& own) {
          std::lock_guard adding{shared->mutex};
          add_to(shared->sums, own.value_or(sync_figures{}));
        });
      });
  return shared->result.get_future();
}

void service_host::close(const error& reason) {
  std::vector<future<void>> endings;
  std::lock_guard lock{mutex_};
  for (const auto& weak : std::exchange(services_, {}))
    if (auto one = weak.lock())
      endings.push_back(one->stop(reason));
  // Bounded, since a hook may be waiting for this very thread. Its actor keeps the engine alive.
  when_all(endings).wait_for(std::chrono::seconds{5});
}

} // namespace shardwire
