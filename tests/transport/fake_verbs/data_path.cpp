// Posting, completing, and the thread that plays the NICs.

#include <sys/eventfd.h>
#include <sys/uio.h>

#include <cstring>

#include "transport/fake_verbs/fabric.hpp"

namespace shardwire::test::fake {
namespace {

/// The memory behind a range of a key, if the key allows it.
std::optional<std::vector<iovec>> open_key(uint32_t number, ibv_pd* domain, uint64_t address,
                                           uint64_t length, int access) {
  auto found = world->keys.find(number);
  if (found == world->keys.end() || found->second.domain != domain ||
      (found->second.access & access) != access || address < found->second.base)
    return std::nullopt;
  std::vector<iovec> memory;
  auto skip = address - found->second.base;
  for (const auto& piece : found->second.pieces) {
    auto skipped = std::min<uint64_t>(skip, piece.length);
    auto taken = std::min(length, piece.length - skipped);
    memory.push_back({reinterpret_cast<void*>(piece.addr + skipped), taken});
    skip -= skipped;
    length -= taken;
  }
  return length == 0 ? std::optional{memory} : std::nullopt;
}

bool leads_to(const queue_pair& from, const queue_pair& to) {
  const auto& path = from.set.ah_attr;
  const auto& nic = to.home().nic();
  const auto& own = from.home().nic().traits;
  auto own_pkey = own.pkeys.at(from.set.pkey_index);
  auto other_pkey = nic.traits.pkeys.at(to.set.pkey_index);
  if (own.rail != nic.traits.rail || ((own_pkey ^ other_pkey) & 0x7FFF) != 0 ||
      ((own_pkey | other_pkey) & 0x8000) == 0)
    return false;
  if (!nic.carries || from.set.dest_qp_num != to.qp_base.qp_num)
    return false;
  if (!nic.traits.ethernet)
    return path.dlid == nic.lid(to.set.port_num);
  auto gid = nic.gid(to.set.port_num, to.set.ah_attr.grh.sgid_index);
  return path.is_global == 1 && path.grh.hop_limit > 0 && gid &&
         std::memcmp(&gid->gid, &path.grh.dgid, sizeof(ibv_gid)) == 0;
}

ibv_wc_status execute(queue_pair& pair, const request& one) {
  if (pair.qp_base.state == IBV_QPS_ERR)
    return IBV_WC_WR_FLUSH_ERR;
  bool reading = one.head.opcode == IBV_WR_RDMA_READ;
  std::vector<iovec> local;
  uint64_t length = 0;
  for (const auto& part : one.parts) {
    auto memory = open_key(part.lkey, pair.qp_base.pd, part.addr, part.length,
                           reading ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (!world->require(memory.has_value(), "a local key does not open its range"))
      return IBV_WC_LOC_PROT_ERR;
    local.insert(local.end(), memory->begin(), memory->end());
    length += part.length;
  }
  if (!world->require(length <= fake_verbs::max_message, "a message is too long"))
    return IBV_WC_LOC_LEN_ERR;
  auto found = world->pairs.find(pair.set.dest_qp_num);
  if (found == world->pairs.end() || found->second.qp_base.state != IBV_QPS_RTS ||
      found->second.set.rq_psn != pair.set.sq_psn || !leads_to(pair, found->second) ||
      !leads_to(found->second, pair))
    return IBV_WC_RETRY_EXC_ERR;
  auto& other = found->second;
  int access = reading ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  auto remote = open_key(one.head.wr.rdma.rkey, other.qp_base.pd, one.head.wr.rdma.remote_addr,
                         length, access);
  if (!remote || (other.set.qp_access_flags & access) == 0) {
    other.qp_base.state = IBV_QPS_ERR;
    world->raise(other.home(), {{.qp = &other.qp_base}, IBV_EVENT_QP_ACCESS_ERR});
    return IBV_WC_REM_ACCESS_ERR;
  }
  if (!reading && other.home().nic().traits.holds_writes) {
    auto& bytes = pair.held_writes.emplace_back(std::vector<char>(length), *remote).first;
    iovec held{bytes.data(), length};
    ::process_vm_readv(::getpid(), &held, 1, local.data(), local.size(), 0);
    return IBV_WC_SUCCESS;
  }
  for (auto& [bytes, target] : std::exchange(pair.held_writes, {})) {
    iovec held{bytes.data(), bytes.size()};
    ::process_vm_writev(::getpid(), &held, 1, target.data(), target.size(), 0);
  }
  // Through the kernel, since a NIC does not fault on registered memory that has been unmapped.
  (reading ? ::process_vm_readv : ::process_vm_writev)(::getpid(), local.data(), local.size(),
                                                       remote->data(), remote->size(), 0);
  return IBV_WC_SUCCESS;
}

void bind_list(mlx5dv_qp_ex* extended, mlx5dv_mkey* target, uint32_t access, uint16_t count,
               ibv_sge* entries) {
  entered call;
  auto& pair = *static_cast<queue_pair*>(extended);
  world->require((pair.wr_flags & IBV_SEND_INLINE) != 0 && pair.qp_base.state == IBV_QPS_RTS,
                 "a list must be inline, on a queue pair that is ready");
  pair.binding_error =
      count > (pair.capacity.max_inline_data + 4) / 16 || world->refuses() ? ENOMEM : 0;
  if (pair.binding_error != 0)
    return;
  auto& bound = world->keys.at(target->lkey);
  bound.access = static_cast<int>(access);
  bound.pieces.assign(entries, entries + count);
  for (const auto& entry : bound.pieces)
    world->require(
        open_key(entry.lkey, bound.domain, entry.addr, entry.length, bound.access).has_value(),
        "an entry's key does not open its range");
  request done{};
  done.head.send_flags = pair.wr_flags;
  world->complete(pair, done, world->refuses() ? IBV_WC_MW_BIND_ERR : IBV_WC_SUCCESS);
}

} // namespace

void add_binding_calls(queue_pair& pair) {
  pair.wr_start = [](ibv_qp_ex*) {};
  pair.wr_complete = [](ibv_qp_ex* same) { return static_cast<queue_pair*>(same)->binding_error; };
  pair.wr_mr_list = bind_list;
}

int post_send(ibv_qp* target, ibv_send_wr* chain, ibv_send_wr** refused) {
  entered call;
  auto& pair = world->pairs.at(target->qp_num);
  world->require(target->state >= IBV_QPS_RTS, "a request was posted too early");
  world->work.notify_all();
  for (bool fails = world->refuses(); chain != nullptr; chain = chain->next) {
    *refused = chain;
    auto most_parts = chain->opcode == IBV_WR_RDMA_READ
                          ? max_parts
                          : static_cast<int>(pair.capacity.max_send_sge);
    if ((fails && chain->next == nullptr) ||
        !world->require(pair.posted - pair.freed < pair.capacity.max_send_wr,
                        "the send queue overflowed") ||
        !world->require(chain->num_sge <= most_parts, "a request has too many parts"))
      return ENOMEM;
    pair.pending.push_back(
        {*chain, {chain->sg_list, chain->sg_list + chain->num_sge}, ++pair.posted});
  }
  return 0;
}

int poll_cq(ibv_cq* polled, int room, ibv_wc* entries) {
  entered call;
  if (world->refuses())
    return -1;
  auto& queue = *static_cast<completion_queue*>(polled);
  int count = 0;
  for (; count < room && !queue.entries.empty(); queue.entries.pop_front()) {
    entries[count++] = queue.entries.front().entry;
    world->pairs.at(queue.entries.front().entry.qp_num).freed = queue.entries.front().frees_up_to;
  }
  return count;
}

int req_notify_cq(ibv_cq* queue, int) {
  entered call;
  if (world->refuses())
    return EIO;
  static_cast<completion_queue*>(queue)->armed = true;
  return 0;
}

void fabric::complete(queue_pair& pair, const request& done, ibv_wc_status status) {
  if (status != IBV_WC_SUCCESS)
    pair.qp_base.state = IBV_QPS_ERR;
  else if ((done.head.send_flags & IBV_SEND_SIGNALED) == 0)
    return;
  auto& queue = *static_cast<completion_queue*>(pair.qp_base.send_cq);
  require(std::ssize(queue.entries) < queue.cqe, "a completion queue overran");
  auto& added = queue.entries.emplace_back(completion{{done.head.wr_id, status}, done.sequence});
  added.entry.qp_num = pair.qp_base.qp_num;
  if (std::exchange(queue.armed, false)) {
    auto& events = *static_cast<channel*>(queue.channel);
    events.fired.push_back(&queue);
    ::eventfd_write(events.signal.get(), 1);
  }
}

void fabric::run_nic() {
  std::unique_lock lock{mutex};
  while (!stopping) {
    bool busy = false;
    for (auto& [number, pair] : pairs)
      for (int turn = 0;
           turn < 4 && !is_paused && !pair.pending.empty() && pair.qp_base.state != IBV_QPS_UNKNOWN;
           ++turn) {
        complete(pair, pair.pending.front(), execute(pair, pair.pending.front()));
        pair.pending.pop_front();
        busy = true;
      }
    if (!busy) {
      work.wait(lock);
      continue;
    }
    // Really late, and slow enough for a test to catch a transfer under way.
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds{300});
    lock.lock();
  }
}

} // namespace shardwire::test::fake
