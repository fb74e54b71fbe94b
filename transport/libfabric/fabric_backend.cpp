// The back end, and the owner's side of libfabric: it opens endpoints, and polls them.

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/buffers/write_grants.hpp"
#include "shardwire/transport/libfabric/fabric_host.hpp"
#include "shardwire/transport/rdma/devices.hpp"

namespace shardwire {
namespace {

using endpoint_list = std::vector<std::shared_ptr<fabric_endpoint>>;

expected<endpoint_list> open_endpoints(const fabric_rails& rails) {
  endpoint_list all;
  for (const auto& rail : rails) {
    SHARDWIRE_TRY(opened, fabric_endpoint::open(rail));
    all.push_back(std::move(opened));
  }
  return all;
}

/// An endpoint on each rail, at which peers are served for as long as this lives.
struct served_endpoints {
  served_endpoints(event_loop& loop, const endpoint_list& endpoints) {
    for (const auto& one : endpoints) {
      addresses.push_back(one->address);
      pollers.push_back(endpoint_poller::start(loop, one));
    }
  }

  std::vector<std::string> addresses;
  std::vector<std::shared_ptr<endpoint_poller>> pollers;
};

/// The owner's side of one peer's channel. It lives on the loop.
///
/// Only closing an endpoint stops a peer. So whatever could do harm late goes through endpoints of
/// the session's own: writes, and the reads that a provider serves with this process's processor.
/// A NIC's reads share one endpoint on each rail.
class fabric_session final : public session, public std::enable_shared_from_this<fabric_session> {
public:
  fabric_session(const std::shared_ptr<fabric_host>& host, std::shared_ptr<served_endpoints> shared,
                 connection accepted)
      : host_(host),
        shared_(std::move(shared)),
        control_(std::make_shared<control_connection>(host->context.loop, std::move(accepted))),
        grants_(host->context.buffers, control_) {}

  void start() {
    auto self = shared_from_this();
    control_->start([self](control_message& message) { return self->receive(message); },
                    [self](const error&) { self->close(); });
    auto offer = make_offer();
    control_->send(
        control_type::hello,
        encode(offer ? *offer : fabric_offer{.problem = "at the peer, " + offer.error().cause}));
  }

  void revoke(uint64_t generation) override {
    // A peer that is frozen would otherwise keep memory that it only reads.
    constexpr std::chrono::seconds longest_hold{5};
    if (grants_.holds(generation))
      overdue_[generation] = {host_->context.loop, longest_hold, [this] { close(); }};
    grants_.revoke(generation);
  }

  void close() override {
    auto self = shared_from_this();
    own_.reset(); // First, since a lost connection does not mean that the peer has stopped.
    shared_.reset();
    overdue_.clear();
    grants_.release_all();
    control_->close();
  }

private:
  expected<std::vector<std::string>> own_addresses() {
    if (!own_) {
      SHARDWIRE_TRY(endpoints, open_endpoints(host_->rails));
      own_.emplace(host_->context.loop, endpoints);
    }
    return own_->addresses;
  }

  expected<fabric_offer> make_offer() {
    SHARDWIRE_TRY(probe, host_->context.buffers.probe_word(libfabric_name));
    SHARDWIRE_TRY(addresses, shared_ ? shared_->addresses : own_addresses());
    fabric_offer offer{std::string{host_->rails[0]->provider()}, addresses, {}, probe};
    for (const auto& rail : host_->rails)
      offer.names.push_back(rail->name);
    return offer;
  }

  bool receive(const control_message& message) {
    if (message.type == control_type::endpoint) {
      control_->send(control_type::endpoint,
                     encode(own_addresses().value_or(std::vector<std::string>{})));
      return true;
    }
    if (uint64_t generation = 0;
        message.type == control_type::released && decode(message.payload, generation))
      overdue_.erase(generation);
    return grants_.receive(message);
  }

  std::shared_ptr<fabric_host> host_;
  std::shared_ptr<served_endpoints> shared_;
  std::shared_ptr<control_connection> control_;
  grant_issuer grants_;
  std::optional<served_endpoints> own_;
  std::map<uint64_t, timer> overdue_; ///< By the generation of a dropped buffer that it holds.
};

/// Opens channels through libfabric, and accepts those of peers. It lives on the loop.
class fabric_backend final : public backend {
public:
  fabric_backend(std::shared_ptr<fabric_host> host, endpoint_list with_keys)
      : host_(std::move(host)), with_keys_(std::move(with_keys)) {}

  std::string_view name() const override { return libfabric_name; }
  traffic carries() const override { return traffic::control; }
  bool may_recover() const override { return true; }

  bool needs_local_registration() const override {
    return host_->rails[0]->is_hardware() || host_->rails[0]->needs(FI_MR_LOCAL);
  }

  void close() override {
    host_->closing.join(); // Endpoints are closed at once from now on.
    for (const auto& [which, end] : decltype(host_->enders){host_->enders})
      end();
  }

  void add_counters(counters& figures) const override {
    for (const auto& rail : host_->rails)
      figures.bytes_by_rail[rail->name] = rail->bytes_moved;
  }

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range) override {
    // A segment is registered once for all uses, so it gets every right that its pages allow.
    auto result = register_with(range, true);
    return result || result.error().code != errc::access ? std::move(result)
                                                         : register_with(range, false);
  }

  void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) override {
    host_->context.door.dial(peer, std::string{libfabric_name},
                             [host = host_, done = std::move(done)](expected<connection> dialled) {
                               if (!dialled)
                                 return done(unexpected{dialled.error()});
                               open_fabric_channel(host, std::move(*dialled), done);
                             });
  }

  std::shared_ptr<session> serve(connection accepted) override {
    auto result = std::make_shared<fabric_session>(host_, shared_endpoints(), std::move(accepted));
    result->start();
    return result;
  }

private:
  /// Null where a session is to serve reads on endpoints of its own.
  std::shared_ptr<served_endpoints> shared_endpoints() {
    if (auto known = served_.lock(); known || !host_->rails[0]->is_hardware())
      return known;
    auto opened = with_keys_.empty() ? open_endpoints(host_->rails) : with_keys_;
    if (!opened || !opened->front()->has_hardware_reads())
      return nullptr;
    auto made = std::make_shared<served_endpoints>(host_->context.loop, *opened);
    served_ = made;
    return made;
  }

  expected<std::unique_ptr<registration>> register_with(const memory_range& range, bool writable) {
    auto result = std::make_unique<fabric_registration>();
    result->rails = host_->rails;
    result->writable = writable;
    if (host_->rails[0]->needs(FI_MR_VIRT_ADDR))
      result->remote_base = reinterpret_cast<uintptr_t>(range.begin);
    auto rights = FI_WRITE | FI_REMOTE_READ | (writable ? FI_READ | FI_REMOTE_WRITE : 0);
    for (size_t index = 0; const auto& rail : host_->rails) {
      SHARDWIRE_TRY(region, rail->register_memory(range.begin, range.size(), rights));
      if (rail->needs(FI_MR_ENDPOINT)) {
        const auto& endpoint = *result->bound_to.emplace_back(with_keys_[index++]);
        SHARDWIRE_CHECK(
            rail->api.check(fi_mr_bind(region.get(), &endpoint.handle->fid, 0), "bind memory"));
        SHARDWIRE_CHECK(rail->api.check(fi_mr_enable(region.get()), "enable memory"));
      }
      result->keys.push_back(fi_mr_key(region.get()));
      result->regions.push_back(std::move(region));
    }
    return result;
  }

  std::shared_ptr<fabric_host> host_;
  const endpoint_list with_keys_;          ///< Set where keys are bound to an endpoint.
  std::weak_ptr<served_endpoints> served_; ///< It lasts while there is a session.
};

} // namespace

expected<std::shared_ptr<backend>> make_libfabric_backend(const backend_context& context) {
  SHARDWIRE_TRY(rails, open_fabric_rails(context.options, context.door.listening()));
  SHARDWIRE_TRY(with_keys,
                rails[0]->needs(FI_MR_ENDPOINT) ? open_endpoints(rails) : endpoint_list{});
  return std::make_shared<fabric_backend>(
      std::shared_ptr<fabric_host>{new fabric_host{context, std::move(rails)}},
      std::move(with_keys));
}

} // namespace shardwire
