#include "shardwire/runtime/mesh/json_values.hpp"

#include <charconv>

#include <fmt/format.h>

#include "shardwire/tensor/tables/table_json.hpp"

namespace shardwire {
namespace {

template <class T>
T or_throw(expected<T> result) {
  if (!result)
    throw std::invalid_argument{result.error().cause};
  return std::move(*result);
}

/// Text, so that a value can be printed and typed in again.
std::string to_hex(const std::string& bytes) {
  std::string text;
  for (unsigned char byte : bytes)
    text += fmt::format("{:02x}", byte);
  return text;
}

std::string bytes_at(const json& in, const std::string& tag) {
  if (!member(in, tag).is_string())
    throw std::invalid_argument{"it is not a serialised " + tag.substr(1) +
                                (tag == "$handle" ? "" : " handle")};
  const auto& text = in[tag].get_ref<const std::string&>();
  std::string bytes(text.size() / 2, '\0');
  for (size_t i = 0; i < bytes.size(); ++i)
    std::from_chars(&text[2 * i], &text[2 * i + 2], reinterpret_cast<uint8_t&>(bytes[i]), 16);
  return bytes;
}

} // namespace

void to_json(json& out, const handle& value) {
  out = {{"$handle", to_hex(value.to_bytes())}};
}

void from_json(const json& in, handle& value) {
  value = or_throw(handle::from_bytes(bytes_at(in, "$handle")));
}

void to_json(json& out, const publisher_handle& value) {
  out = {{"$publisher", to_hex(value.to_bytes())}};
}

void from_json(const json& in, publisher_handle& value) {
  value = or_throw(publisher_handle::from_bytes(bytes_at(in, "$publisher")));
}

void to_json(json& out, const tables_handle& value) {
  out = {{"$tables", to_hex(value.to_bytes())}};
}

void from_json(const json& in, tables_handle& value) {
  value = or_throw(tables_handle::from_bytes(bytes_at(in, "$tables")));
}

void to_json(json& out, const store_handle& value) {
  out = {{"$store", to_hex(value.to_bytes())}};
}

void from_json(const json& in, store_handle& value) {
  value = or_throw(store_handle::from_bytes(bytes_at(in, "$store")));
}

void to_json(json& out, const table_status& value) {
  constexpr std::array phases{"settled", "resharding", "in_doubt", "offloaded"};
  out = {{"phase", phases.at(static_cast<size_t>(value.phase))},
         {"plan", value.plan},
         {"device_bytes", value.device_bytes},
         {"lost_ranks", value.lost_ranks},
         {"lost_shards", value.lost_shards}};
}

void to_json(json& out, const peer_id& value) {
  out = to_string(value);
}

void from_json(const json& in, peer_id& value) {
  value = or_throw(peer_id::parse(in.get<std::string>()));
}

void to_json(json& out, const mesh_shape& value) {
  out = to_string(value);
}

void from_json(const json& in, mesh_shape& value) {
  auto text = in.get<std::string>();
  value = text.empty() ? mesh_shape{} : or_throw(mesh_shape::parse(text));
}

void to_json(json& out, const rank_state& value) {
  out = {{"rank", value.rank},
         {"state", to_string(value.phase)},
         {"generation", value.generation},
         {"host", value.host},
         {"pid", value.pid},
         {"address", value.address ? json(*value.address) : json{}},
         {"exit_status", value.exit_status},
         {"signal", value.signal},
         {"exception", value.exception},
         {"last_lines", value.last_lines}};
}

void from_json(const json& in, rank_state& value) {
  value = {in.at("rank"),        rank_phase::lost, in.at("generation"),
           in.at("host"),        in.at("pid"),     {},
           in.at("exit_status"), in.at("signal"),  in.at("exception"),
           in.at("last_lines")};
  for (uint8_t i = 0; i < static_cast<uint8_t>(rank_phase::lost); ++i)
    if (in.at("state").get<std::string>() == to_string(static_cast<rank_phase>(i)))
      value.phase = static_cast<rank_phase>(i);
  if (!in.at("address").is_null())
    value.address = in["address"].get<peer_id>();
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(gpu_counters, bytes_by_route, registrations_by_route, why_not,
                                   staging_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(counters, registrations, scans, evictions, registered_bytes,
                                   idle_registered_bytes, buffers, quarantined_buffers, connections,
                                   retries, rail_failovers, transport_failovers, bytes_by_transport,
                                   bytes_by_rail, failed_transfers, gpu, tcp_fallbacks,
                                   tcp_fallback_cause)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(lease_figures, holder, version, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(party_figures, is_publisher, name, version, lag,
                                   versions_per_minute, pull_bytes_per_second, leases)

SHARDWIRE_DEFINE_JSON(transfer_report, useful_bytes, wire_bytes, requests, bytes_by_transport)
SHARDWIRE_DEFINE_JSON(reshard_report, changed_tables, moved, copied_bytes, kept_bytes,
                      offloaded_bytes, peak_device_bytes)
SHARDWIRE_DEFINE_JSON(volume_handle, owner, id)
SHARDWIRE_DEFINE_JSON(volume_usage, capacity, used_bytes, keys)
SHARDWIRE_DEFINE_JSON(locality, kind, transport, reason, chunk_bytes, parallelism)
SHARDWIRE_DEFINE_JSON(mesh_view, shape, processes)
SHARDWIRE_DEFINE_JSON(process_metrics, transfers, leases, revoked_leases, failed_pulls,
                      offered_versions, held_versions, calls, failed_calls, parties)
SHARDWIRE_DEFINE_JSON(registered_range, address, bytes, shareable, users, keys)

} // namespace shardwire
