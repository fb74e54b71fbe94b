// The back end, and the owner's side of verbs: it makes queue pairs, and the NIC does the rest.

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffers/write_grants.hpp"
#include "shardwire/transport/rdma/devices.hpp"
#include "shardwire/transport/verbs/key_joiner.hpp"
#include "shardwire/transport/verbs/protocol.hpp"
#include "shardwire/transport/verbs/rail_choice.hpp"
#include "shardwire/transport/verbs/verbs_channel.hpp"

namespace shardwire {
namespace {

/// The owner's side of one peer's channel. It lives on the loop.
class verbs_session final : public session, public std::enable_shared_from_this<verbs_session> {
public:
  verbs_session(const std::shared_ptr<verbs_host>& host, connection accepted)
      : host_(host),
        control_(std::make_shared<control_connection>(host->context.loop, std::move(accepted))),
        grants_(host->context.buffers, control_) {}

  void start() {
    auto self = shared_from_this();
    control_->start([self](control_message& message) { return self->receive(message); },
                    [self](const error&) { self->close(); });
    control_->send(control_type::hello, encode(make_offer()));
  }

  void revoke(uint64_t generation) override { grants_.revoke(generation); }

  void close() override {
    auto self = shared_from_this();
    pairs_.clear(); // First, since a lost connection does not mean that the writer has stopped.
    grants_.release_all();
    control_->close();
  }

private:
  verbs_offer make_offer() const {
    auto probe = host_->context.buffers.probe_word(verbs_name);
    if (!probe)
      return {.problem = "the peer " + probe.error().cause};
    verbs_offer offer{.probe = *probe};
    for (uint32_t index = 0; index < host_->chosen_rails; ++index)
      if (const auto& port = *host_->rails[index]; port.usable)
        offer.ports.push_back({index,
                               port.name,
                               port.is_ethernet(),
                               {port.network.address.begin(), port.network.address.end()}});
      else
        offer.problem = "at the peer, " + port.usable.error().cause;
    return offer;
  }

  bool receive(const control_message& message) {
    if (message.type != control_type::endpoint)
      return grants_.receive(message);
    pair_request asked;
    if (!decode(message.payload, asked) || host_->is_spare(asked.owner_rail))
      return false;
    pairs_.erase(asked.slot);
    if (auto made = queue_pair::create(host_->rails, asked.owner_rail, 0))
      host_->connector.connect(pairs_[asked.slot] = std::move(*made), asked.address,
                               [this, asked](const auto& outcome) { answer(asked, outcome); });
    else
      answer(asked, unexpected{made.error()});
    return true;
  }

  void answer(const pair_request& asked, const expected<void>& outcome) {
    pair_reply reply{asked.slot, asked.address.number};
    if (outcome)
      reply.address = pairs_.at(asked.slot)->address();
    else
      reply.problem = outcome.error().cause;
    control_->send(control_type::endpoint, encode(reply));
  }

  std::shared_ptr<verbs_host> host_;
  std::shared_ptr<control_connection> control_;
  grant_issuer grants_;
  std::map<uint8_t, std::shared_ptr<queue_pair>> pairs_; ///< By slot.
};

/// Opens channels over RDMA verbs, and accepts those of peers. It lives on the loop.
class verbs_backend final : public backend {
public:
  verbs_backend(const backend_context& context, const rail_choice& choice) : context_(context) {
    auto all = choice.chosen;
    all.insert(all.end(), choice.spare.begin(), choice.spare.end());
    host_ = std::make_shared<verbs_host>(context, std::move(all), choice.chosen.size());
    for (uint32_t index = 0; index < host_->chosen_rails; ++index)
      host_->watch(index);
    if (!context.options.indirect_keys)
      return;
    if (auto joiner = key_joiner::create(choice.chosen))
      joiner_ = std::move(*joiner);
    else
      context.log.warn("indirect_keys has no effect: " + joiner.error().cause);
  }

  void close() override {
    host_->connector.close();
    host_->events.clear();
    host_->registrar.close();
  }

  std::optional<joined_key> join(const pin& memory, size_t index) override {
    if (!joiner_)
      return std::nullopt;
    auto joined = joiner_->join(memory, index);
    if (joined)
      return *joined;
    context_.log.warn_once("indirect keys",
                           "using extents and no indirect key: " + joined.error().cause);
    return std::nullopt;
  }

  void add_counters(counters& figures) const override {
    for (uint32_t index = 0; const auto& port : host_->rails) {
      if (!host_->is_spare(index++) || port->bytes_moved > 0)
        figures.bytes_by_rail[port->name] = port->bytes_moved;
      figures.rail_failovers += port->failovers;
    }
  }

  std::string_view name() const override { return verbs_name; }
  std::string_view gpu_route() const override { return "rdma"; }
  traffic carries() const override { return traffic::control; }
  bool may_recover() const override { return true; }
  bool needs_local_registration() const override { return true; }

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range) override {
    return host_->registrar.register_memory(range);
  }

  void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) override {
    context_.door.dial(peer, std::string{verbs_name},
                       [this, done = std::move(done)](expected<connection> dialled) {
                         if (!dialled)
                           return done(unexpected{dialled.error()});
                         open_verbs_channel(host_, std::move(*dialled), done);
                       });
  }

  std::shared_ptr<session> serve(connection accepted) override {
    auto result = std::make_shared<verbs_session>(host_, std::move(accepted));
    result->start();
    return result;
  }

private:
  backend_context context_;
  std::shared_ptr<verbs_host> host_;
  std::unique_ptr<key_joiner> joiner_;
};

} // namespace

expected<std::shared_ptr<backend>> make_verbs_backend(const backend_context& context) {
  SHARDWIRE_TRY(api, verbs_api::load());
  SHARDWIRE_TRY(choice, choose_rails(*api, context.options));
  if (choice.chosen.empty())
    return unexpected{choice.explain_none()};
  return std::make_shared<verbs_backend>(context, choice);
}

} // namespace shardwire
