#pragma once

// The side of TCP that starts transfers. It cuts them into frames of up to 4 MiB, and scatters what
// it reads straight into the destination. A cancelled read discards what is in flight.
//
// For a read of 1 MiB or more, in runs of 4 KiB on average, the owner hands the socket its pages
// with `vmsplice` and copies nothing. The kernel may read those pages after the owner has answered,
// so the reader asks again whether the buffers live once it has every byte. Writes are always
// copied, since the caller's memory must not be read after they have ended.
//
// From 8 MiB on, the copy threads receive, since one thread cannot keep up with such an owner. The
// frames then go over up to four connections. An engine has only one spare connection for each copy
// thread but the first, since reads from many peers are parallel already. A channel gives its
// spares back after 10 s without a large read. Writes keep to the first connection, which is the
// one that a fence closes.

#include "shardwire/transport/backend.hpp"

namespace shardwire {

/// `spare_streams` is how many more connections the engine's channels may open, for large reads.
std::shared_ptr<channel> open_tcp_channel(const backend_context& context, const peer_id& peer,
                                          connection dialled, std::shared_ptr<int> spare_streams);

} // namespace shardwire
