#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/services/host/service_host.hpp"
#include "shardwire/services/store/blob_store.hpp"
#include "shardwire/services/store/directory.hpp"

namespace shardwire {
namespace storage {
namespace {

/// A volume's service: the home of some keys, and the memory for any home's values.
class volume final : public service {
public:
  volume(service_actor& self, int64_t capacity, uint64_t id)
      : self_(self), volumes_(self), memory_(self, volumes_, capacity), keys_(self, volumes_, id) {}

  caf::message_handler handlers() override { return self_.serve<request>(*this); }

  void lose(client_id client) override {
    keys_.forget(client);
    watchers_.erase(client);
  }

  template <class Request>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): other handlers keep their request.
  auto handle(client_id client, Request asked) {
    if constexpr (std::is_same_v<Request, ask_usage>)
      return expected<volume_usage>{{memory_.capacity, memory_.used(), keys_.keys()}};
    else if constexpr (std::is_same_v<Request, await_end>)
      return watchers_[client].get_future();
    else if constexpr (requires { memory_.handle(client, asked); })
      return memory_.handle(client, std::move(asked));
    else
      return keys_.handle(client, std::move(asked));
  }

private:
  service_actor& self_;
  volume_clients volumes_;
  blob_store memory_;
  directory keys_;
  std::map<client_id, promise<void>> watchers_;
};

const error closed{errc::cancelled, "the volume was closed"};

} // namespace
} // namespace storage

struct store_volume::state {
  ~state() { actor->stop(storage::closed); }

  volume_handle handle;
  std::shared_ptr<service_ref> actor;
};

expected<store_volume> store_volume::make(service_host& host, int64_t capacity) {
  if (capacity < 1)
    return fail(errc::invalid_argument,
                "the capacity is {}; give each volume a positive number of bytes", capacity);
  volume_handle own{host.transfers().self(), random_id()};
  SHARDWIRE_TRY(
      actor, host.spawn({storage::actor_name(own)}, [capacity, id = own.id](service_actor& self) {
        return std::make_unique<storage::volume>(self, capacity, id);
      }));
  auto made = std::make_shared<state>();
  made->handle = std::move(own);
  made->actor = std::move(actor);
  return store_volume{std::move(made)};
}

const volume_handle& store_volume::handle() const {
  return state_->handle;
}

service_ref& store_volume::service() const {
  return *state_->actor;
}

volume_actor actor_of(const store_volume& service) {
  return caf::actor_cast<volume_actor>(service.service().actor());
}

future<void> store_volume::close() const {
  return state_->actor->stop(storage::closed);
}

} // namespace shardwire
