#include "shardwire/cli/reshard/plan_estimate.hpp"

#include <algorithm>
#include <cmath>

#include "shardwire/services/sync/stripe_protocol.hpp"

namespace shardwire {

namespace {

/// For changes at random places and to random values, which take most.
double delta_bytes(const plan_figures::traffic& pair, double changed, size_t relaying_replicas) {
  constexpr double bits_beyond_log = 1.65; // What a gap's code takes beyond log2 of the mean gap.
  auto whole = static_cast<double>(pair.bytes);
  auto gap_bytes = changed > 0 ? (bits_beyond_log - std::log2(changed)) / 8 : 0;
  auto delta = changed * (whole + gap_bytes * static_cast<double>(pair.elements));
  return delta * static_cast<double>(std::max<size_t>(relaying_replicas, 4)) <= whole ? delta
                                                                                      : whole;
}

/// How much longer than one transfer a swarm takes, while its first stripes spread and its last
/// end.
double swarm_overhead(size_t replicas, int64_t elements) {
  constexpr double stripes_per_doubling =
      4.0 * sync::stripes_in_flight; // As bench/fan_out.py finds.
  return stripes_per_doubling * std::log2(replicas) /
         static_cast<double>(sync::stripe_count(elements));
}

} // namespace

plan_estimate estimate(const plan_figures& figures, const plan_conditions& given, bool with_relays,
                       std::optional<planned_quantising> quantising) {
  const auto& twins = figures.first_twins;
  std::vector<double> received(twins.size());
  std::vector<double> held(twins.size());
  std::vector<size_t> replicas(twins.size());
  for (auto first : twins)
    ++replicas[first];
  double all_sent = 0;
  double most_sent = 0;
  double most_served = 0;
  int64_t elements = 0;
  bool has_swarm = false;
  for (const auto& row : figures.pairs) {
    double sent = 0;
    double served = 0;
    for (size_t to = 0; to < row.size(); ++to) {
      auto whole = static_cast<double>(row[to].bytes);
      auto relaying = with_relays ? replicas[twins[to]] : 0;
      auto bytes = given.changed ? delta_bytes(row[to], *given.changed, relaying) : whole;
      bool is_relayed = with_relays && twins[to] != to && bytes == whole; // Deltas are not.
      has_swarm = has_swarm || (is_relayed && whole > 0);
      received[to] += bytes;
      held[to] += whole;
      sent += is_relayed ? 0 : bytes;
      served += twins[to] == to ? whole : 0;
      elements += twins[to] == to ? row[to].elements : 0;
    }
    all_sent += sent;
    most_sent = std::max(most_sent, sent);
    most_served = std::max(most_served, served);
  }
  auto busiest = std::max(most_sent, std::ranges::max(received));
  busiest *= 1 + (has_swarm ? swarm_overhead(std::ranges::max(replicas), elements) : 0);
  // In bytes that `memcpy` would take as long for. A pass that only reads takes half.
  double work = 0;
  if (quantising) {
    bool reads_twice = !traits_of(quantising->format).matrix_suffix.empty();
    work += most_served * quantising->shrinkage * (reads_twice ? 1.5 : 1);
  }
  if (given.changed)
    work += 2 * (most_served + std::ranges::max(held));
  return {std::llround(all_sent), busiest * 8 / (given.link_gbps * 1e9),
          work / (given.memory_gbs * 1e9)};
}

} // namespace shardwire
