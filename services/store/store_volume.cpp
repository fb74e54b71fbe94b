#include "shardwire/services/store/blob_store.hpp"
#include "shardwire/services/store/directory.hpp"
#include "shardwire/services/host/actor_host.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire {
namespace storage {
namespace {

class volume final : public resident {
public:
  volume(mailbox& box, int64_t capacity, uint64_t id)
      : lines_(box), memory_(box, lines_, capacity), keys_(box, lines_, id) {
    lines_.on_caller_lost = [this](line_id line) { keys_.forget(line); };
    lines_.on_request = [this](const caller& from, request asked) {
      std::visit([&](auto& one) { handle(from, one); }, asked);
    };
  }

  line_listener& door() override { return lines_; }

  void advance() override {
    keys_.advance();
    memory_.advance();
    lines_.flush();
  }

  void add_figures(sync_figures&) const override {}
  void stop(const error&) override {}
  bool is_quiet() const override { return true; }

private:
  using caller = switchboard::caller;

  template <class Request>
  void handle(const caller& from, Request& asked) {
    if constexpr (std::is_same_v<Request, ask_usage>)
      lines_.answer(from, volume_usage{memory_.capacity, memory_.used(), keys_.keys()});
    else if constexpr (requires { memory_.handle(from, asked); })
      memory_.handle(from, asked);
    else if constexpr (!std::is_same_v<Request, await_end>)
      keys_.handle(from, std::move(asked));
  }

  switchboard lines_;
  blob_store memory_;
  directory keys_;
};

const error closed{errc::cancelled, "the volume was closed"};

} // namespace
} // namespace storage

struct store_volume::state {
  ~state() { actor->stop(storage::closed); }

  volume_handle handle;
  std::shared_ptr<resident_ref> actor;
};

expected<store_volume> store_volume::make(actor_host& host, int64_t capacity) {
  if (capacity < 1)
    return fail(errc::invalid_argument, "the capacity is {}; give each volume some bytes",
                capacity);
  volume_handle own{host.transfers().self(), random_id()};
  auto actor = host.spawn({storage::actor_name(own)}, [capacity, id = own.id](mailbox& box) {
    return std::make_unique<storage::volume>(box, capacity, id);
  });
  auto made = std::make_shared<state>();
  made->handle = std::move(own);
  made->actor = std::move(actor);
  return store_volume{std::move(made)};
}

const volume_handle& store_volume::handle() const {
  return state_->handle;
}

future<void> store_volume::close() const {
  return state_->actor->stop(storage::closed);
}

} // namespace shardwire
