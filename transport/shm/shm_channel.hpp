#pragma once

// The side of shared memory that starts transfers. It maps the owner's memfd, which it gets over an
// abstract Unix socket, and worker threads copy with streaming vector stores. Ordinary memory is
// copied with `process_vm_readv` and `process_vm_writev` (peer_process.hpp).
//
// CUDA IPC is part of this back end (gpu_imports.hpp), because it needs just what this has: a Unix
// socket for descriptors, mapped generation words, grants, and a check that the owner lives. A
// dying process's sockets may close before its GPU work stops. So a peer that has mapped GPU memory
// says goodbye before it hangs up, and the owner keeps the grants of one that does not until that
// process has exited.

#include "shardwire/transport/backend.hpp"

namespace shardwire {

inline constexpr std::string_view shm_name = "shm";

/// In a shm extent, the key is a segment's id and the base an offset into it. With this key the
/// base is an address in the owner's ordinary memory.
inline constexpr uint64_t ordinary_memory_key = 0;

void open_shm_channel(const backend_context& context, connection dialled,
                      callback<std::shared_ptr<channel>> done);

} // namespace shardwire
