// Registration, and the owner's side of verbs: it makes queue pairs, and the NIC does the rest.

#include <algorithm>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/verbs/verbs_channel.hpp"
#include "shardwire/transport/verbs/verbs_job.hpp"
#include "shardwire/transport/wire.hpp"
#include "shardwire/transport/write_grants.hpp"

namespace shardwire {
namespace {

struct verbs_registration final : registration {
  rail_list rails;
  std::vector<verbs_ptr<ibv_mr>> regions;
};

expected<std::unique_ptr<registration>> register_on(const rail_list& rails,
                                                    const memory_range& range, bool writable) {
  auto result = std::make_unique<verbs_registration>();
  result->rails = rails;
  result->remote_base = reinterpret_cast<uintptr_t>(range.base);
  result->writable = writable;
  int rights =
      IBV_ACCESS_REMOTE_READ | (writable ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : 0);
  for (const auto& port : rails) {
    SHARDWIRE_TRY(registered, port->register_memory(range.base, range.size, rights));
    result->keys.push_back(registered->rkey);
    result->local_keys.push_back(registered->lkey);
    result->regions.push_back(std::move(registered));
  }
  return result;
}

/// Ports on one subnet share the start of their GIDs.
ptrdiff_t closeness(const rail& port, const queue_pair_address& other) {
  if (port.is_ethernet() != other.ethernet)
    return -1;
  std::string_view own{reinterpret_cast<const char*>(port.gid.gid.raw), sizeof(ibv_gid)};
  // What follows says nothing about the wiring: a port's GUID, or the host part of an address.
  own = own.substr(0, own.starts_with(std::string(10, '\0')) ? 15 : 8);
  return std::mismatch(own.begin(), own.end(), other.gid.begin(), other.gid.end()).first -
         own.begin();
}

class verbs_session final : public session, public std::enable_shared_from_this<verbs_session> {
public:
  verbs_session(const backend_context& context, rail_list rails, extent probe, unique_fd socket)
      : rails_(std::move(rails)),
        probe_(std::move(probe)),
        control_(std::make_shared<control_connection>(context.loop, std::move(socket))),
        grants_(context.buffers, control_) {}

  void start() {
    auto self = shared_from_this();
    control_->start([self](control_message& message) { return self->receive(message); },
                    [self](const error&) { self->close(); });
  }

  void revoke(uint64_t generation) override { grants_.revoke(generation); }

  void close() override {
    auto self = shared_from_this();
    pairs_.clear(); // First, since a lost connection does not mean that the writer has stopped.
    grants_.release_all();
    control_->close();
  }

private:
  bool receive(const control_message& message) {
    if (message.type != control_type::hello)
      return grants_.receive(message);
    std::vector<queue_pair_address> offered;
    if (!pairs_.empty() || !decode(message.payload, offered))
      return false;
    verbs_answer answer{{}, probe_, "the two sides have no fabric in common"};
    for (uint32_t index = 0; index < rails_.size() && !offered.empty(); ++index) {
      auto nearest = std::max_element(offered.begin(), offered.end(), [&](auto& a, auto& b) {
        return closeness(*rails_[index], a) < closeness(*rails_[index], b);
      });
      if (has_nearer_rail(*nearest, index))
        continue;
      if (auto made = pair_with(*nearest, index); made)
        answer.pairs.push_back({nearest->rail, pairs_.back()->address()});
      else
        answer.problem = "the peer's " + made.error().cause;
      offered.erase(nearest);
    }
    control_->send(control_type::hello, encode(answer));
    return true;
  }

  bool has_nearer_rail(const queue_pair_address& other, uint32_t index) const {
    return std::any_of(rails_.begin() + index + 1, rails_.end(), [&](const auto& later) {
      return closeness(*later, other) > closeness(*rails_[index], other);
    });
  }

  expected<void> pair_with(const queue_pair_address& other, uint32_t index) {
    SHARDWIRE_TRY(pair, queue_pair::create(rails_, index, 0));
    SHARDWIRE_CHECK(pair->connect(other));
    pairs_.push_back(std::move(pair));
    return {};
  }

  rail_list rails_;
  extent probe_;
  std::shared_ptr<control_connection> control_;
  grant_issuer grants_;
  std::vector<std::unique_ptr<queue_pair>> pairs_;
};

class verbs_backend final : public backend {
public:
  verbs_backend(const backend_context& context, rail_list rails)
      : context_(context), rails_(std::move(rails)), probe_word_(context.door.self().incarnation) {}

  expected<void> register_probe() {
    memory_range word{reinterpret_cast<std::byte*>(&probe_word_), sizeof probe_word_};
    auto registered = register_on(rails_, word, false);
    if (!registered)
      return fail(errc::unavailable, "{}", registered.error().cause);
    probe_ = std::move(*registered);
    return {};
  }

  std::string_view name() const override { return verbs_name; }
  bool needs_local_registration() const override { return true; }

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range) override {
    // A segment is registered once for all uses, so it gets every right that its pages allow.
    auto result = register_on(rails_, range, true);
    return result || result.error().code == errc::limit ? std::move(result)
                                                        : register_on(rails_, range, false);
  }

  void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) override {
    context_.door.dial(peer, std::string{verbs_name},
                       [this, done = std::move(done)](expected<connection> dialled) {
                         if (!dialled)
                           return done(unexpected{dialled.error()});
                         open_verbs_channel(context_, rails_, std::move(*dialled), done);
                       });
  }

  std::shared_ptr<session> serve(connection accepted) override {
    auto result = std::make_shared<verbs_session>(
        context_, rails_, extent{probe_->remote_base, sizeof probe_word_, probe_->keys},
        std::move(accepted.socket));
    result->start();
    return result;
  }

private:
  backend_context context_;
  rail_list rails_;
  uint64_t probe_word_;
  std::unique_ptr<registration> probe_;
};

} // namespace

expected<std::shared_ptr<backend>> make_verbs_backend(const backend_context& context) {
  SHARDWIRE_TRY(api, verbs_api::load());
  SHARDWIRE_TRY(rails, open_rails(*api));
  auto result = std::make_shared<verbs_backend>(context, std::move(rails));
  SHARDWIRE_CHECK(result->register_probe());
  return result;
}

} // namespace shardwire
