#include "shardwire/transport/libfabric/fabric_initiator.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <filesystem>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/libfabric/fabric_queue.hpp"

namespace shardwire {
namespace {

/// Such a provider gives each channel an address of its own, so no other socket leads there.
void shut_down_sockets_to(const std::map<std::string, fi_addr_t>& peers) {
  std::error_code problem;
  for (std::filesystem::directory_iterator entry{"/proc/self/fd", problem}, end;
       !problem && entry != end; entry.increment(problem)) {
    auto number = static_cast<int>(parse_integer(entry->path().filename().string()).value_or(-1));
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    if (::getpeername(number, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
        peers.contains({reinterpret_cast<const char*>(&peer), size}))
      ::shutdown(number, SHUT_RDWR);
  }
}

} // namespace

expected<std::shared_ptr<fabric_initiator>> fabric_initiator::open(
    event_loop& loop, worker_pool& closing, const std::shared_ptr<fabric_rail>& rail) {
  SHARDWIRE_TRY(endpoint, fabric_endpoint::open(rail));
  auto made = std::make_shared<fabric_initiator>(loop, closing);
  made->endpoint_ = endpoint;
  made->poller_ = endpoint_poller::start(loop, std::move(endpoint), &fabric_queue::note_completion,
                                         [raw = made.get()] { return raw->after_turn(); });
  return made;
}

fi_addr_t fabric_initiator::peer_at(const std::string& address) {
  if (auto known = peers_.find(address); known != peers_.end())
    return known->second;
  fi_addr_t inserted = FI_ADDR_NOTAVAIL;
  if (fi_av_insert(endpoint_->peers.get(), address.c_str(), 1, &inserted, 0, nullptr) != 1)
    return FI_ADDR_NOTAVAIL;
  return peers_[address] = inserted;
}

void fabric_initiator::poll_soon() {
  if (poller_)
    poller_->poll_soon();
}

bool fabric_initiator::after_turn() {
  auto self = shared_from_this();
  for (auto* one : std::exchange(due, {}))
    if (queues.contains(one)) // An earlier one's channel may have ended it.
      one->take_turn();
  // A new endpoint is the only way to be rid of the addresses of peers that have gone.
  if (constexpr size_t most_unused = 1024;
      posted == 0 && peers_.size() > 2 * queues.size() + most_unused)
    retire();
  if (is_retired() && std::ranges::none_of(queues, &fabric_queue::awaits_completions) &&
      !std::exchange(has_drained_, true))
    closing_ = {loop_, {}, [this] { close(); }};
  return posted > 0 || !due.empty();
}

void fabric_initiator::retire() {
  if (!is_retired())
    closing_ = {loop_, fabric_queue::patience, [this] { close(); }};
  poll_soon();
}

/// The provider `tcp` of libfabric 1.17 frees a half-received read twice when its endpoint closes,
/// and crashes. It copes with a connection that ends first, which only its socket can bring about.
void fabric_initiator::stop_polling() {
  if (poller_ && posted > 0 && !endpoint_->rail->is_hardware()) {
    shut_down_sockets_to(peers_);
    for (int turns = 0; posted > 0 && turns < 1000; ++turns)
      poller_->take_completions();
  }
  poller_.reset();
}

void fabric_initiator::close() {
  stop_polling();
  closer_.post([self = shared_from_this(), ending = std::move(endpoint_)]() mutable {
    ending.reset();
    auto& loop = self->loop_;
    loop.post([self = std::move(self)] { self->tell_queues(); });
  });
}

void fabric_initiator::close_at_once() {
  stop_polling();
  endpoint_.reset();
  shared_from_this()->tell_queues();
}

void fabric_initiator::tell_queues() {
  while (!queues.empty())
    queues.extract(queues.begin()).value()->note_endpoint_closed();
}

} // namespace shardwire
