#include "bare_libfabric.hpp"

#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/socket.h>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/libfabric/fabric_endpoint.hpp"
#include "shardwire/transport/rdma/request_queue.hpp"

namespace shardwire {
namespace {

struct bare_end {
  std::shared_ptr<fabric_endpoint> endpoint;
  std::shared_ptr<fid_mr> region;
};

expected<bare_end> open_bare_end(const view& memory) {
  SHARDWIRE_TRY(rails, open_fabric_rails({.transport = "libfabric"}, {{"127.0.0.1"}}));
  SHARDWIRE_TRY(endpoint, fabric_endpoint::open(rails[0]));
  SHARDWIRE_TRY(region, rails[0]->register_memory(memory.data(), memory.geometry.bytes(),
                                                  FI_READ | FI_REMOTE_READ));
  return bare_end{endpoint, std::move(region)};
}

} // namespace

expected<void> serve_bare_libfabric(const view& source, int socket) {
  SHARDWIRE_TRY(own, open_bare_end(source));
  uint64_t base =
      own.endpoint->rail->needs(FI_MR_VIRT_ADDR) ? reinterpret_cast<uintptr_t>(source.data()) : 0;
  auto offer = encode(own.endpoint->address, base, fi_mr_key(own.region.get()));
  ::send(socket, offer.data(), offer.size(), MSG_NOSIGNAL);
  // It polls only between the reader's two bytes, since other programs take turns on these cores.
  for (char mark = 0; ::recv(socket, &mark, 1, 0) == 1;)
    while (::recv(socket, &mark, 1, MSG_DONTWAIT) < 0)
      for (int turns = 0; turns < 64; ++turns)
        if (fi_cq_entry unused{};
            fi_cq_read(own.endpoint->completions.get(), &unused, 1) == -FI_EAVAIL)
          return fail(errc::io, "libfabric failed at the owner");
  return {};
}

expected<std::function<expected<void>()>> connect_bare_libfabric(const view& target, int socket) {
  SHARDWIRE_TRY(own, open_bare_end(target));
  std::string offer(1024, '\0');
  offer.resize(std::max<ssize_t>(::recv(socket, offer.data(), offer.size(), 0), 0));
  std::string address;
  uint64_t base = 0;
  uint64_t key = 0;
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  if (!decode(offer, address, base, key) ||
      fi_av_insert(own.endpoint->peers.get(), address.c_str(), 1, &peer, 0, nullptr) != 1)
    return fail(errc::peer_lost, "the owner did not start");
  return [=, own = own]() -> expected<void> {
    constexpr auto chunk = request_queue::max_chunk_bytes;
    constexpr auto depth = request_queue::max_bytes_in_flight / chunk;
    auto size = target.geometry.bytes();
    std::vector<fi_context2> contexts((size + chunk - 1) / chunk);
    ::send(socket, "(", 1, MSG_NOSIGNAL);
    for (int64_t posted = 0, done = 0; done < std::ssize(contexts);) {
      while (posted < std::min(done + depth, std::ssize(contexts)) &&
             fi_read(own.endpoint->handle.get(), target.data() + posted * chunk,
                     std::min(chunk, size - posted * chunk), fi_mr_desc(own.region.get()), peer,
                     base + posted * chunk, key, &contexts[posted]) == 0)
        ++posted;
      std::array<fi_cq_entry, depth> entries{};
      auto count = fi_cq_read(own.endpoint->completions.get(), entries.data(), depth);
      if (count < 0 && count != -FI_EAGAIN)
        return fail(errc::io, "a bare read failed");
      done += std::max<ssize_t>(count, 0);
    }
    ::send(socket, ")", 1, MSG_NOSIGNAL);
    return {};
  };
}

} // namespace shardwire
