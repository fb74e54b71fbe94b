#pragma once

/// The `verbs` back end reads and writes a peer's memory through the NICs, with no work for the
/// peer's CPU.
///
/// ### Which ports are used
///
/// A process chooses the fastest ports, and of those the ones nearest its GPU, up to four. Each is
/// called a rail. Peers reach the process's memory through these ports, and transfers are spread
/// over them. Ports are chosen when the runtime starts, so one that is down then is not used later.
///
/// The settings can name other ports, and the fabric's partition, service level and traffic class.
/// Where NCCL's variables give those, they are the defaults.
///
/// In some clusters a NIC reaches only the NICs on its own rail. So a reader whose chosen ports
/// have not reached an owner within a second tries its other ports too, and registers its memory on
/// the one that works. It never uses a port that the setting `nics` leaves out.
///
/// A port has at most 32 MiB of requests in flight, and 32 KiB more for each peer, so that reading
/// from hundreds of owners does not flood it.
///
/// ### When a link fails
///
/// A local link that goes down is noticed at once. A remote one is noticed when the NIC's retries
/// run out, after about 7 s with the default `ack_timeout` and `retry_count`. Shardwire then
/// connects again on the rails that still work, through any address of the peer that answers, and
/// the transfers start again.
///
/// With no rail left, transfers go on over TCP. Verbs is then tried again in the background, after
/// 5 s at first and at most 5 minutes apart. A connection that still has one rail takes back
/// another at its first idle moment after the local port has come up. It learns that a remote port
/// is back only when it is next rebuilt.

#include "shardwire/transport/verbs/rail.hpp"

namespace shardwire {

struct rail_choice {
  rail_list all;
  rail_list chosen;
  rail_list spare; ///< The others that the settings allow, for owners that no chosen one reaches.
  std::vector<std::string> problems; ///< With devices that would not open, or unusable ports.

  /// Why none was chosen.
  error explain_none() const;
};

/// Opens every port, and picks by the settings and by PCI distance. Only bad settings fail it.
expected<rail_choice> choose_rails(const verbs_api& api, const settings& options);

} // namespace shardwire
