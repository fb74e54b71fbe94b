#pragma once

// The side of verbs that starts transfers, with RDMA READ and WRITE on reliable connected queue
// pairs. Each chosen port gets one queue pair for each peer (lane_set.hpp). Requests have up to 1
// MiB, and are posted in chains of up to 32, of which only the last is signalled. Each chain goes
// to the rail with the fewest bytes in flight. The loop sleeps on one completion channel for each
// rail, and never polls an idle queue.
//
// No verb cancels a single request. So a cancelled transfer posts nothing more, and ends when its
// last requests have completed. It destroys the queue pairs only if no other transfer uses them, or
// if nothing completes for half a second.
//
// A refused key ends the queue pairs on both sides. The transfers that were flushed with it are
// retried. For the one at fault, the owner is asked whether its buffer lives, which tells a stale
// handle from a bad key.

#include "shardwire/transport/verbs/verbs_host.hpp"

namespace shardwire {

void open_verbs_channel(const std::shared_ptr<verbs_host>& host, connection dialled,
                        callback<std::shared_ptr<channel>> done);

} // namespace shardwire
