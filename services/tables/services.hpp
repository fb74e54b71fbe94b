#pragma once

#include "shardwire/services/host/service.hpp"
#include "shardwire/services/sync/publisher.hpp"
#include "shardwire/services/sync/subscriber.hpp"
#include "shardwire/tensor/kernels/digest.hpp"

namespace shardwire::tables {

/// What resharding needs of a runtime. Its thread may outlive that, and each of these then fails.
struct services {
  peer_id self;
  duration timeout{};
  std::function<expected<std::shared_ptr<service_ref>>(const std::string&, service_actor::maker)>
      spawn;
  std::function<expected<publisher>(const weights&, const publisher_options&)> make_publisher;
  std::function<expected<subscriber>(std::vector<publisher_handle>, const weights&,
                                     const subscriber_options&)>
      make_subscriber;
  std::function<future<void>(const view& source, const view& target)> convert;
  std::function<void()> release_idle_registrations;
  /// Set by the tables themselves, once they have an actor.
  std::function<future<digest>(const digest_part&)> digest_of;
};

} // namespace shardwire::tables
