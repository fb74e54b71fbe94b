#include <sys/eventfd.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include <gtest/gtest.h>

#include "transport/fake_verbs/fabric.hpp"

namespace shardwire::test {
namespace fake {

fabric* world = nullptr;

/// RoCE has the usual four: link-local and IPv4, each as v1 and v2. Each port has its own subnet.
std::optional<ibv_gid_entry> device::gid(int port, uint32_t index) const {
  if (traits.has_own_address && index == fake_verbs::routable_gid_index + 1)
    return ibv_gid_entry{{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 127, 0, 0, 1}},
                         index,
                         static_cast<uint32_t>(port),
                         IBV_GID_TYPE_ROCE_V2};
  if (index > (traits.ethernet ? fake_verbs::routable_gid_index : 0))
    return std::nullopt;
  ibv_gid_entry entry{{}, index, static_cast<uint32_t>(port)};
  entry.gid_type = !traits.ethernet ? IBV_GID_TYPE_IB
                   : index % 2 == 0 ? IBV_GID_TYPE_ROCE_V1
                                    : IBV_GID_TYPE_ROCE_V2;
  auto* bytes = entry.gid.raw;
  bytes[index < 2 ? 0 : 10] = index < 2 ? 0xFE : 0xFF;
  bytes[index < 2 ? 1 : 11] = index < 2 ? 0x80 : 0xFF;
  bytes[13] = number;
  bytes[14] = port;
  bytes[15] = 1;
  return entry;
}

bool fabric::refuses(int cause) {
  if (calls_until_failure == 0 || --calls_until_failure > 0)
    return false;
  errno = cause;
  return true;
}

bool fabric::require(bool condition, const std::string& rule) {
  if (!condition)
    violations.push_back(rule);
  return condition;
}

/// The lowest free key, so that an old key soon opens other memory.
uint32_t fabric::add_key(key added) {
  uint32_t number = 1;
  while (keys.contains(number))
    ++number;
  keys[number] = std::move(added);
  return number;
}

void fabric::raise(context& at, const ibv_async_event& event) {
  at.events.push_back(event);
  ::eventfd_write(at.signal.get(), 1);
}

} // namespace fake

using fake::world;

fake_verbs::fake_verbs(const std::vector<fake_nic>& nics) {
  world = new fake::fabric;
  for (const auto& traits : nics) {
    auto& added = world->devices.emplace_back();
    traits.name.copy(added.name, sizeof added.name - 1);
    added.traits = traits;
    added.number = static_cast<int>(world->devices.size());
  }
  world->nic = std::thread{[] { world->run_nic(); }};
  verbs_api::substitute(&fake::table());
}

fake_verbs::~fake_verbs() {
  verbs_api::substitute(nullptr);
  {
    std::lock_guard lock{world->mutex};
    world->stopping = true;
  }
  world->work.notify_all();
  world->nic.join();
  EXPECT_EQ(world->violations, std::vector<std::string>{});
  EXPECT_EQ(world->unacknowledged_events, 0);
  EXPECT_EQ(world->contexts.size() + world->domains.size() + world->channels.size() +
                world->queues.size() + world->pairs.size() + world->keys.size(),
            0)
      << "verbs objects leaked";
  delete std::exchange(world, nullptr);
}

void fake_verbs::fail_call(int64_t nth, int registration_errno) {
  std::lock_guard lock{world->mutex};
  world->registration_errno = registration_errno;
  world->calls_until_failure = nth;
}

bool fake_verbs::call_failed() {
  std::lock_guard lock{world->mutex};
  return std::exchange(world->calls_until_failure, 0) == 0;
}

void fake_verbs::limit_locked_memory(int64_t bytes) {
  std::lock_guard lock{world->mutex};
  world->lockable_bytes = bytes;
}

void fake_verbs::remap(void* address, size_t size) {
  auto map = [size](void* at, int flags) {
    return ::mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  };
  std::lock_guard lock{world->mutex};
  std::shared_ptr<void> former{map(nullptr, 0), [size](void* at) { ::munmap(at, size); }};
  std::memcpy(former.get(), address, size);
  ASSERT_EQ(map(address, MAP_FIXED), address);
  world->former_pages.push_back(former);
  auto begin = reinterpret_cast<uint64_t>(address);
  auto moved_to = reinterpret_cast<uint64_t>(former.get());
  for (auto& [number, one] : world->keys)
    for (const auto& piece : std::exchange(one.pieces, {})) {
      auto end = piece.addr + piece.length;
      auto first = std::clamp<uint64_t>(begin, piece.addr, end);
      auto last = std::clamp<uint64_t>(begin + size, piece.addr, end);
      auto add = [&pieces = one.pieces, &piece](uint64_t at, uint64_t length) {
        if (length > 0)
          pieces.push_back({at, static_cast<uint32_t>(length), piece.lkey});
      };
      add(piece.addr, first - piece.addr);
      add(moved_to + (first - begin), last - first);
      add(last, end - last);
      if (first < last)
        one.former_pages.push_back(former);
    }
}

bool fake_verbs::holds_former_pages() {
  std::lock_guard lock{world->mutex};
  return !std::ranges::all_of(world->former_pages, &std::weak_ptr<void>::expired);
}

void fake_verbs::set_link(const std::string& nic, bool up, bool with_event) {
  std::lock_guard lock{world->mutex};
  for (auto& one : world->devices)
    if (one.name == nic) {
      one.carries = up;
      one.reports_up = with_event ? up : one.reports_up;
    }
  for (auto& one : world->contexts)
    if (with_event && one.nic().name == nic)
      world->raise(one, {{.port_num = 1}, up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR});
}

void fake_verbs::break_device(const std::string& nic) {
  std::lock_guard lock{world->mutex};
  for (auto& one : world->contexts)
    if (one.nic().name == nic) {
      one.nic().broken = true;
      one.nic().carries = false;
      world->raise(one, {{}, IBV_EVENT_DEVICE_FATAL});
    }
}

void fake_verbs::break_queue_pairs(ibv_event_type event) {
  std::lock_guard lock{world->mutex};
  for (auto& [number, pair] : world->pairs) {
    pair.qp_base.state = IBV_QPS_UNKNOWN; // Completes nothing, so only the event can tell.
    world->raise(pair.home(), event == IBV_EVENT_CQ_ERR
                                  ? ibv_async_event{{.cq = pair.qp_base.send_cq}, event}
                                  : ibv_async_event{{.qp = &pair.qp_base}, event});
  }
}

int64_t fake_verbs::calls() {
  std::lock_guard lock{world->mutex};
  return world->calls;
}

int64_t fake_verbs::indirect_keys() {
  std::lock_guard lock{world->mutex};
  return std::count_if(world->keys.begin(), world->keys.end(),
                       [](auto& one) { return one.second.indirect; });
}

ibv_ah_attr fake_verbs::last_path() {
  return last_connection().ah_attr;
}

ibv_qp_attr fake_verbs::last_connection() {
  std::lock_guard lock{world->mutex};
  return world->last_connection;
}

void fake_verbs::hold_connections(bool is_held) {
  std::lock_guard lock{world->mutex};
  world->holds_connections = is_held;
  world->work.notify_all();
}

int fake_verbs::held_connections() {
  std::lock_guard lock{world->mutex};
  return world->held_connections;
}

void fake_verbs::time_out_connections(int count) {
  std::lock_guard lock{world->mutex};
  world->connections_to_time_out = count;
}

void fake_verbs::pause(bool is_paused) {
  std::lock_guard lock{world->mutex};
  world->is_paused = is_paused;
  world->work.notify_all();
}

int64_t fake_verbs::posted_bytes() {
  std::lock_guard lock{world->mutex};
  int64_t bytes = 0;
  for (const auto& [number, pair] : world->pairs)
    for (const auto& one : pair.pending)
      for (const auto& part : one.parts)
        bytes += part.length;
  return bytes;
}

int64_t fake_verbs::completion_channels() {
  std::lock_guard lock{world->mutex};
  return std::ssize(world->channels);
}

int fake_verbs::rights_of(uint64_t key) {
  std::lock_guard lock{world->mutex};
  return world->keys.at(key).access;
}

std::vector<std::string> fake_verbs::take_violations() {
  std::lock_guard lock{world->mutex};
  return std::exchange(world->violations, {});
}

} // namespace shardwire::test
