// Registration, and the owner's side of verbs: it makes queue pairs, and the NIC does the rest.

#include <algorithm>
#include <list>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffers/write_grants.hpp"
#include "shardwire/transport/verbs/gpu_registrar.hpp"
#include "shardwire/transport/verbs/key_joiner.hpp"
#include "shardwire/transport/verbs/rail_choice.hpp"
#include "shardwire/transport/verbs/rail_events.hpp"
#include "shardwire/transport/verbs/verbs_channel.hpp"
#include "shardwire/transport/verbs/verbs_job.hpp"

namespace shardwire {
namespace {

struct verbs_registration final : registration {
  rail_list rails;
  std::shared_ptr<const void> room_in_window;
  std::vector<verbs_ptr<ibv_mr>> regions;
};

expected<std::unique_ptr<registration>> register_on(const rail_list& rails,
                                                    const memory_range& range, bool writable,
                                                    gpu_registrar* gpu = nullptr) {
  auto result = std::make_unique<verbs_registration>();
  if (gpu != nullptr) {
    SHARDWIRE_TRY(room, gpu->reserve(range));
    result->room_in_window = room;
  }
  result->rails = rails;
  result->remote_base = reinterpret_cast<uintptr_t>(range.begin);
  result->writable = writable;
  bool any_works =
      std::any_of(rails.begin(), rails.end(), [](const auto& port) { return !port->broken; });
  for (const auto& port : rails) {
    if (port->broken && any_works) { // No queue pair will ever use its keys.
      result->keys.push_back(0);
      result->local_keys.push_back(0);
      continue;
    }
    SHARDWIRE_TRY(registered, gpu != nullptr ? gpu->register_on(*port, range)
                                             : port->register_memory(range.begin, range.size(),
                                                                     access_flags(writable)));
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

/// The owner's side of one peer's channel. It lives on the loop.
class verbs_session final : public session, public std::enable_shared_from_this<verbs_session> {
public:
  verbs_session(const backend_context& context, rail_list rails, expected<extent> probe,
                unique_fd socket)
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
    spare_.reset();
    grants_.release_all();
    control_->close();
  }

private:
  bool receive(const control_message& message) {
    if (message.type == control_type::spare_pair)
      return replace_spare(message.payload);
    if (message.type != control_type::hello)
      return grants_.receive(message);
    std::vector<queue_pair_address> offered;
    if (!pairs_.empty() || !decode(message.payload, offered))
      return false;
    verbs_answer answer{
        {},
        probe_.value_or(extent{}),
        probe_ ? "the two sides have no fabric in common" : "the peer " + probe_.error().cause};
    for (uint32_t index = 0; probe_ && index < rails_.size() && !offered.empty(); ++index) {
      if (!rails_[index]->usable) {
        answer.problem = "at the peer, " + rails_[index]->usable.error().cause;
        continue;
      }
      auto nearest = std::max_element(offered.begin(), offered.end(), [&](auto& a, auto& b) {
        return closeness(*rails_[index], a) < closeness(*rails_[index], b);
      });
      if (has_nearer_rail(*nearest, index))
        continue;
      if (auto made = pair_with(*nearest, index); made) {
        answer.pairs.push_back({nearest->rail, (*made)->address()});
        pairs_.push_back(std::move(*made));
      } else {
        answer.problem = "the peer's " + made.error().cause;
      }
      offered.erase(nearest);
    }
    control_->send(control_type::hello, encode(answer));
    return true;
  }

  bool replace_spare(const std::string& payload) {
    queue_pair_address other;
    uint32_t index = 0;
    if (!decode(payload, other, index) || index >= rails_.size())
      return false;
    spare_.reset();
    std::vector<queue_pair_address> answer;
    if (auto made = pair_with(other, index); made) {
      spare_ = std::move(*made);
      answer.push_back(spare_->address());
    }
    control_->send(control_type::spare_pair, encode(answer));
    return true;
  }

  bool has_nearer_rail(const queue_pair_address& other, uint32_t index) const {
    return std::any_of(rails_.begin() + index + 1, rails_.end(), [&](const auto& later) {
      return later->usable && closeness(*later, other) > closeness(*rails_[index], other);
    });
  }

  expected<std::unique_ptr<queue_pair>> pair_with(const queue_pair_address& other, uint32_t index) {
    SHARDWIRE_TRY(pair, queue_pair::create(rails_, index, 0));
    SHARDWIRE_CHECK(pair->connect(other));
    return std::move(pair);
  }

  rail_list rails_;
  expected<extent> probe_;
  std::shared_ptr<control_connection> control_;
  grant_issuer grants_;
  std::vector<std::unique_ptr<queue_pair>> pairs_;
  std::unique_ptr<queue_pair> spare_;
};

/// Opens channels over RDMA verbs, and accepts those of peers. It lives on the loop.
class verbs_backend final : public backend {
public:
  verbs_backend(const backend_context& context, rail_list rails)
      : context_(context), rails_(std::move(rails)), gpu_(context) {
    for (const auto& port : rails_)
      events_.emplace_back(context.loop, port, context.log);
    if (!context.options.indirect_keys)
      return;
    if (auto joiner = key_joiner::create(rails_))
      joiner_ = std::move(*joiner);
    else
      context.log.warn("indirect_keys has no effect: " + joiner.error().cause);
  }

  void close() override {
    events_.clear();
    gpu_.close();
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
    for (const auto& port : rails_) {
      figures.bytes_by_rail[port->name] = port->bytes_moved;
      figures.rail_failovers += port->failovers;
    }
  }

  std::string_view name() const override { return verbs_name; }
  std::string_view gpu_route() const override { return "rdma"; }
  bool may_recover() const override { return true; }
  bool needs_local_registration() const override { return true; }

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range) override {
    if (range.device.kind != device_kind::cpu)
      return register_on(rails_, range, true, &gpu_);
    // A segment is registered once for all uses, so it gets every right that its pages allow.
    auto result = register_on(rails_, range, true);
    return result || result.error().code != errc::access ? std::move(result)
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
        context_, rails_, context_.buffers.probe_word(verbs_name), std::move(accepted.socket));
    result->start();
    return result;
  }

private:
  backend_context context_;
  rail_list rails_;
  gpu_registrar gpu_;
  std::list<rail_events> events_;
  std::unique_ptr<key_joiner> joiner_;
};

} // namespace

expected<std::shared_ptr<backend>> make_verbs_backend(const backend_context& context) {
  SHARDWIRE_TRY(api, verbs_api::load());
  SHARDWIRE_TRY(choice, choose_rails(*api, context.options));
  if (choice.chosen.empty())
    return unexpected{choice.explain_none()};
  return std::make_shared<verbs_backend>(context, std::move(choice.chosen));
}

} // namespace shardwire
