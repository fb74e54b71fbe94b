#pragma once

// Between a reader and the publisher that is the tracker of its swarm. A swarm is the readers of
// the same publishers. They cut the model into the same stripes, and pass those on to each other.

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "shardwire/services/sync/publisher_handle.hpp"

namespace shardwire::sync {

inline constexpr size_t most_stripes = 256;

/// For a model of so many elements. Smaller ones would cost more in messages than they gain.
constexpr int64_t stripe_count(int64_t elements) {
  constexpr int64_t smallest_stripe = 256 << 10;
  return std::clamp<int64_t>(elements / smallest_stripe, 1, most_stripes);
}

/// How many stripes one reader fetches at a time, and one host sends.
inline constexpr uint32_t stripes_in_flight = 4;

/// A subscriber that serves what it has of a version.
struct relay_address {
  publisher_handle relay;
  uint64_t memory_id = 0;
  bool withholds = false; ///< Whether its grant leaves some buffers out.

  static void fields(auto& self, auto& visit) { visit(self.relay, self.memory_id, self.withholds); }
};

struct joined {
  /// No other reader is known to want its bytes, so it may read them all at once.
  bool is_alone = false;

  static void fields(auto& self, auto& visit) { visit(self.is_alone); }
};

/// Begins one reader's fetch of a version. Releasing the ticket ends it.
struct join {
  using reply = joined;

  uint64_t ticket = 0;
  std::string swarm;
  int64_t version = 0;
  std::string host;
  std::string layout; ///< Equal for readers of the very same boxes.
  /// Of some thousand random elements of the model, those that the layout has, rising. So the
  /// tracker can tell how much two layouts share.
  std::vector<uint32_t> samples;
  std::vector<bool> wanted; ///< These two have a flag for each stripe.
  std::vector<bool> held;
  int64_t source_hosts = 1; ///< How many hosts its publishers are on.
  std::optional<relay_address> own_relay;

  static void fields(auto& self, auto& visit) {
    visit(self.ticket, self.swarm, self.version, self.host, self.layout, self.samples, self.wanted,
          self.held, self.source_hosts, self.own_relay);
  }
};

struct stripe_order {
  /// Without one the reader asks again, unless it `is_done`.
  std::optional<uint32_t> stripe;
  bool is_done = false;
  /// It takes what it can from each in turn, and the rest from the publishers.
  std::vector<relay_address> relays;
  int64_t patience = 0; ///< Nanoseconds, after which it gives up on a relay.

  static void fields(auto& self, auto& visit) {
    visit(self.stripe, self.is_done, self.relays, self.patience);
  }
};

/// Says what came of earlier orders, and waits for the next.
struct ask_stripe {
  using reply = stripe_order;

  uint64_t ticket = 0;
  std::vector<uint32_t> fetched;
  std::optional<uint32_t> given_up;
  std::vector<uint64_t> failed_relays; ///< Their ids.

  static void fields(auto& self, auto& visit) {
    visit(self.ticket, self.fetched, self.given_up, self.failed_relays);
  }
};

} // namespace shardwire::sync
