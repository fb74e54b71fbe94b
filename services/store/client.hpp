#pragma once

#include <set>

#include "shardwire/services/store/volume_clients.hpp"
#include "shardwire/transport/executor/executor.hpp"

namespace shardwire::storage {

class client;

/// One operation on one key or volume, as its coroutine sees the client.
struct store_operation {
  /// Asks its volume, which an error then names.
  template <class Request>
  future<typename Request::reply> ask(Request asked) const;

  const place& home() const;

  client& runner;
  size_t volume = 0;
  duration timeout{};
};

/// An operation that is ready to run in the client's actor. It is made on the caller's thread.
struct prepared_operation {
  size_t volume = 0;
  std::string key;
  std::function<future<void>(store_operation)> start;
};

/// The service that runs one `store`'s operations.
class client final : public service {
public:
  client(service_actor& own, std::vector<place> all);

  /// It ends by the timeout, and its error names the key.
  future<void> run(prepared_operation one, std::optional<duration> timeout);

  /// Since this process began, or for a run that the user named, since this client first saw it.
  duration age_in_run(const std::string& chosen_name);

  /// The slots for casts, which all gets share, and which are freed when none is under way.
  expected<std::shared_ptr<staging_pool>> landing();

  future<void> stop(const error& reason) override;

  service_actor& self;
  volume_clients volumes;
  const std::vector<place> places;
  const uint64_t id;
  /// Homes where its shares may be waiting for other writers'.
  std::set<size_t> homes_with_shares;
  bool withdraws_at_end = false;

private:
  std::weak_ptr<staging_pool> landing_;
  std::map<std::string, moment> named_runs_;
};

/// The work's result, with the volume named in any error but the caller's own cancelling.
template <class T>
future<T> at_volume(place where, future<T> work) {
  auto outcome = co_await work;
  if (!outcome && outcome.error().code != errc::cancelled)
    co_return unexpected{at_volume(where, outcome.error())};
  co_return outcome;
}

template <class Request>
future<typename Request::reply> store_operation::ask(Request asked) const {
  return at_volume(home(), runner.volumes.ask(home().volume, std::move(asked)));
}

} // namespace shardwire::storage
