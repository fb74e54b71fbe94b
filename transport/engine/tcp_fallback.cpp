#include "shardwire/transport/engine/tcp_fallback.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<void> tcp_fallback::check(const peer_id& peer, const std::string& why_no_rdma) const {
  if (context_.options.tcp_fallback || context_.options.transport == "tcp" ||
      peer.network == context_.door.self().network)
    return {};
  return fail(
      errc::unavailable,
      "RDMA cannot be used ({}), and tcp_fallback is off; run `shardwire doctor --peer`, or "
      "set SHARDWIRE_TCP_FALLBACK=true",
      !why_no_rdma.empty()        ? why_no_rdma
      : !unusable_device_.empty() ? unusable_device_
                                  : "this host has no RDMA device");
}

void tcp_fallback::note_transfer(const peer_id& peer, const std::string& why_no_rdma) {
  const auto& cause = why_no_rdma.empty() ? unusable_device_ : why_no_rdma;
  if (cause.empty())
    return;
  std::unique_lock lock{mutex_};
  ++transfers_;
  if (cause == last_cause_)
    return;
  last_cause_ = cause;
  lock.unlock();
  // Causes that differ only in a size or a NIC's number are one.
  auto topic = cause;
  std::erase_if(topic, [](char letter) { return letter >= '0' && letter <= '9'; });
  context_.log.warn_once(
      topic,
      fmt::format("RDMA IS NOT IN USE: tensors to and from {} take TCP, which is much slower, "
                  "although this host has an RDMA device ({}). `shardwire doctor --peer` "
                  "tests the path, and SHARDWIRE_TCP_FALLBACK=false makes this an error.",
                  to_string(peer), cause));
}

void tcp_fallback::add_counters(counters& figures) const {
  std::lock_guard lock{mutex_};
  figures.tcp_fallbacks = transfers_;
  figures.tcp_fallback_cause = last_cause_;
}

} // namespace shardwire
