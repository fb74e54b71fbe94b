// Making and destroying verbs objects.

#include <sys/eventfd.h>
#include <sys/mman.h>

#include <algorithm>

#include "cuda/gpu_memory.hpp"
#include "transport/fake_verbs/fabric.hpp"

namespace shardwire::test::fake {
namespace {

unique_fd make_signal() {
  return unique_fd{::eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)};
}

bool take_signal(const unique_fd& signal) {
  eventfd_t count = 0;
  return ::eventfd_read(signal.get(), &count) == 0;
}

template <class List, class T>
int destroy(List& list, T* object, bool in_use, const std::string& what) {
  if (!world->require(!in_use, what + " was destroyed while in use"))
    return EBUSY;
  world->require(list.remove_if([&](const auto& one) { return &one == object; }) == 1,
                 what + " is unknown");
  return 0;
}

template <class List, class Test>
bool any(const List& list, Test test) {
  return std::any_of(list.begin(), list.end(), test);
}

ibv_device** get_device_list(int* count) {
  entered call;
  if (world->refuses())
    return nullptr;
  auto** list = new ibv_device* [world->devices.size() + 1] {};
  *count = 0;
  for (auto& one : world->devices)
    list[(*count)++] = &one;
  return list;
}

ibv_context* open_context(ibv_device* nic, bool devx) {
  entered call;
  if (world->refuses())
    return nullptr;
  auto& made = world->contexts.emplace_back();
  made.ibv_context::device = nic;
  made.ops.post_send = post_send;
  made.ops.poll_cq = poll_cq;
  made.ops.req_notify_cq = req_notify_cq;
  made.signal = make_signal();
  made.async_fd = made.signal.get();
  made.devx = devx;
  return &made;
}

int close_device(ibv_context* closed) {
  entered call;
  auto its = [&](const auto& one) { return one.context == closed; };
  return destroy(world->contexts, closed,
                 any(world->domains, its) || any(world->queues, its) || any(world->channels, its),
                 "a context");
}

int query_device(ibv_context* at, ibv_device_attr* limits) {
  entered call;
  limits->phys_port_cnt = static_cast<context*>(at)->nic().traits.ports;
  limits->max_sge = 2 * max_parts;
  limits->max_sge_rd = max_parts;
  limits->max_qp_rd_atom = limits->max_qp_init_rd_atom =
      static_cast<context*>(at)->nic().traits.max_read_depth;
  return world->refuses() ? EIO : 0;
}

int query_port(ibv_context* at, uint8_t port, ibv_port_attr* link) {
  entered call;
  const auto& nic = static_cast<context*>(at)->nic();
  link->state = nic.reports_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  link->active_mtu = IBV_MTU_1024;
  link->active_speed = nic.traits.speed;
  link->active_width = nic.traits.width;
  link->gid_tbl_len = 8;
  link->pkey_tbl_len = nic.traits.pkeys.size();
  link->max_msg_sz = fake_verbs::max_message;
  link->lid = nic.lid(port);
  link->link_layer = nic.traits.ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  return world->refuses() ? EIO : 0;
}

int query_gid(ibv_context* at, uint32_t port, uint32_t index, ibv_gid_entry* entry, uint32_t,
              size_t) {
  entered call;
  auto found = static_cast<context*>(at)->nic().gid(static_cast<int>(port), index);
  *entry = found.value_or(ibv_gid_entry{});
  return found ? 0 : ENODATA;
}

int query_pkey(ibv_context* at, uint8_t, int index, __be16* key) {
  entered call;
  const auto& table = static_cast<context*>(at)->nic().traits.pkeys;
  if (index >= std::ssize(table))
    return -1;
  *key = htobe16(table[index]);
  return 0;
}

ibv_pd* alloc_pd(ibv_context* at) {
  entered call;
  return world->refuses() ? nullptr : &world->domains.emplace_back(ibv_pd{at});
}

int dealloc_pd(ibv_pd* domain) {
  entered call;
  return destroy(world->domains, domain,
                 any(world->keys, [&](auto& one) { return one.second.domain == domain; }) ||
                     any(world->pairs, [&](auto& one) { return one.second.qp_base.pd == domain; }),
                 "a protection domain");
}

/// `dma_buf` is -1 for memory that is named by its address.
ibv_mr* add_region(ibv_pd* domain, uint64_t address, size_t size, int access, int dma_buf) {
  entered call;
  world->require(size > 0, "an empty range was registered");
  world->require((access & IBV_ACCESS_REMOTE_WRITE) == 0 || (access & IBV_ACCESS_LOCAL_WRITE) != 0,
                 "remote write needs local write");
  auto locked = static_cast<int64_t>(size);
  for (const auto& [number, one] : world->keys)
    for (const auto& piece : one.pieces)
      locked += one.indirect ? 0 : piece.length;
  bool broken = static_cast<context*>(domain->context)->nic().broken;
  errno = broken ? EIO : ENOMEM;
  if (broken || locked > world->lockable_bytes || world->refuses(world->registration_errno))
    return nullptr;
  key added{domain, access, address, {{address, static_cast<uint32_t>(size), 0}}};
  auto is_device =
      reinterpret_cast<bool (*)(uint64_t)>(find_in_double("fake_cuda_is_device_address"));
  if (dma_buf >= 0 || (is_device != nullptr && is_device(address))) {
    auto* seen = reinterpret_cast<char* (*)(int, uint64_t, size_t)>(
        find_in_double("fake_cuda_pin_for_nic"))(dma_buf, address, size);
    errno = EFAULT;
    if (seen == nullptr)
      return nullptr;
    auto skew = (added.pieces.front().addr = reinterpret_cast<uintptr_t>(seen)) % ::getpagesize();
    added.gpu_pages = {seen - skew,
                       [length = size + skew](void* start) { ::munmap(start, length); }};
  }
  auto number = world->add_key(std::move(added));
  return new ibv_mr{domain->context, domain, reinterpret_cast<void*>(address), size, 0,
                    number,          number};
}

ibv_mr* reg_mr(ibv_pd* domain, void* base, size_t size, int access) {
  return add_region(domain, reinterpret_cast<uintptr_t>(base), size, access, -1);
}

ibv_mr* reg_dmabuf_mr(ibv_pd* domain, uint64_t, size_t size, uint64_t address, int file,
                      int access) {
  return add_region(domain, address, size, access, file);
}

int dereg_mr(ibv_mr* region) {
  entered call;
  auto uses_it = [&](const ibv_sge& part) { return part.lkey == region->lkey; };
  world->require(!any(world->keys, [&](auto& one) { return any(one.second.pieces, uses_it); }),
                 "a region was deregistered under an indirect key");
  for (const auto& [number, pair] : world->pairs)
    world->require(!any(pair.pending, [&](auto& one) { return any(one.parts, uses_it); }),
                   "a region was deregistered under a request");
  world->keys.erase(region->lkey);
  delete region;
  return 0;
}

ibv_comp_channel* create_comp_channel(ibv_context* at) {
  entered call;
  if (world->refuses())
    return nullptr;
  auto& made = world->channels.emplace_back();
  made.context = at;
  made.signal = make_signal();
  made.fd = made.signal.get();
  return &made;
}

int destroy_comp_channel(ibv_comp_channel* ended) {
  entered call;
  return destroy(world->channels, ended,
                 any(world->queues, [&](auto& one) { return one.channel == ended; }),
                 "a completion channel");
}

ibv_cq* create_cq(ibv_context* at, int size, void*, ibv_comp_channel* events, int) {
  entered call;
  if (world->refuses())
    return nullptr;
  auto& made = world->queues.emplace_back();
  made.context = at;
  made.cqe = size;
  made.channel = events;
  return &made;
}

int destroy_cq(ibv_cq* queue) {
  entered call;
  // The kernel takes back its events that nobody has read.
  if (auto* events = static_cast<channel*>(queue->channel))
    for (auto unread = std::erase(events->fired, queue); unread > 0; --unread)
      take_signal(events->signal);
  return destroy(
      world->queues, queue,
      static_cast<completion_queue*>(queue)->unacknowledged > 0 ||
          any(world->pairs, [&](auto& one) { return one.second.qp_base.send_cq == queue; }),
      "a completion queue");
}

int get_cq_event(ibv_comp_channel* events, ibv_cq** queue, void**) {
  entered call;
  auto& source = *static_cast<channel*>(events);
  if (!take_signal(source.signal))
    return -1;
  *queue = source.fired.front();
  source.fired.pop_front();
  ++static_cast<completion_queue*>(*queue)->unacknowledged;
  return 0;
}

void ack_cq_events(ibv_cq* queue, unsigned count) {
  entered call;
  static_cast<completion_queue*>(queue)->unacknowledged -= static_cast<int>(count);
}

ibv_qp* create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  entered call;
  errno = EOPNOTSUPP;
  if (!static_cast<context*>(domain->context)->nic().traits.makes_queue_pairs || world->refuses())
    return nullptr;
  auto number = ++world->last_pair_number;
  auto& made = world->pairs[number];
  made.capacity = wanted->cap;
  made.qp_base.context = domain->context;
  made.qp_base.pd = domain;
  made.qp_base.send_cq = wanted->send_cq;
  made.qp_base.qp_num = number;
  return &made.qp_base;
}

int modify_qp(ibv_qp* changed, ibv_qp_attr* to, int mask) {
  entered call;
  static const std::map<ibv_qp_state, int> needed{
      {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
      {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
      {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC},
      {IBV_QPS_ERR, 0}};
  if (!world->require(mask == (needed.at(to->qp_state) | IBV_QP_STATE),
                      "a transition has the wrong attributes") ||
      !world->require(to->qp_state == IBV_QPS_ERR || to->qp_state == changed->state + 1,
                      "a state was skipped"))
    return EINVAL;
  if (world->refuses())
    return EIO;
  if (to->qp_state == IBV_QPS_RTR) {
    ++world->held_connections;
    world->work.wait(call, [] { return !world->holds_connections; });
    --world->held_connections;
    if (world->connections_to_time_out > 0) {
      --world->connections_to_time_out;
      return ETIMEDOUT;
    }
  }
  auto& set = world->pairs.at(changed->qp_num).set;
  if (to->qp_state == IBV_QPS_INIT) {
    set = *to;
  } else if (to->qp_state == IBV_QPS_RTR) {
    world->require(to->path_mtu <= IBV_MTU_1024, "the path's MTU exceeds the link's");
    world->require(to->max_dest_rd_atomic <= max_read_depth, "too many reads were allowed");
    set.ah_attr = to->ah_attr;
    set.dest_qp_num = to->dest_qp_num;
    set.rq_psn = to->rq_psn;
  } else if (to->qp_state == IBV_QPS_RTS) {
    world->require(to->max_rd_atomic > 0 && to->max_rd_atomic <= max_read_depth,
                   "the read depth is wrong");
    world->require(to->timeout > 0 && to->retry_cnt < 7, "a dead peer would never be noticed");
    set.sq_psn = to->sq_psn;
    set.timeout = to->timeout;
    set.retry_cnt = to->retry_cnt;
    world->last_connection = set;
  }
  changed->state = to->qp_state;
  world->work.notify_all();
  return 0;
}

int destroy_qp(ibv_qp* ended) {
  entered call;
  world->pairs.erase(uint32_t{ended->qp_num});
  return 0;
}

int get_async_event(ibv_context* at, ibv_async_event* event) {
  entered call;
  auto& source = *static_cast<context*>(at);
  if (!take_signal(source.signal))
    return -1;
  *event = source.events.front();
  source.events.pop_front();
  ++world->unacknowledged_events;
  return 0;
}

void ack_async_event(ibv_async_event*) {
  entered call;
  --world->unacknowledged_events;
}

ibv_qp* create_binding_qp(ibv_context*, ibv_qp_init_attr_ex* wanted, mlx5dv_qp_init_attr* extras) {
  ibv_qp_init_attr plain{nullptr, wanted->send_cq, wanted->recv_cq, nullptr, wanted->cap};
  auto* made = create_qp(wanted->pd, &plain);
  entered call;
  world->require((extras->send_ops_flags & MLX5DV_QP_EX_WITH_MR_LIST) != 0 &&
                     (wanted->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0,
                 "a queue pair cannot bind keys");
  if (made != nullptr)
    add_binding_calls(world->pairs.at(made->qp_num));
  return made;
}

mlx5dv_mkey* create_mkey(mlx5dv_mkey_init_attr* wanted) {
  entered call;
  world->require(static_cast<context*>(wanted->pd->context)->devx, "an indirect key needs DEVX");
  if (world->refuses())
    return nullptr;
  auto number = world->add_key({wanted->pd, 0, 0, {}, true});
  return new mlx5dv_mkey{number, number};
}

int destroy_mkey(mlx5dv_mkey* ended) {
  entered call;
  world->keys.erase(ended->lkey);
  delete ended;
  return 0;
}

const mlx5_api mlx5{[](ibv_device* nic) { return static_cast<device*>(nic)->traits.mlx5; },
                    [](ibv_device* nic, mlx5dv_context_attr* how) {
                      return open_context(nic, how->flags == MLX5DV_CONTEXT_FLAGS_DEVX);
                    },
                    create_binding_qp,
                    create_mkey,
                    destroy_mkey,
                    [](ibv_qp_ex* pair) -> mlx5dv_qp_ex* { return static_cast<queue_pair*>(pair); },
                    [](ibv_qp* pair) { return reinterpret_cast<ibv_qp_ex*>(pair); }};

} // namespace

const verbs_api& table() {
  static const verbs_api api{[] { return IBV_FORK_UNNEEDED; },
                             [] { return 0; },
                             get_device_list,
                             [](ibv_device** list) { delete[] list; },
                             [](ibv_device* nic) { return open_context(nic, false); },
                             close_device,
                             query_device,
                             query_port,
                             query_gid,
                             alloc_pd,
                             dealloc_pd,
                             reg_mr,
                             dereg_mr,
                             create_comp_channel,
                             destroy_comp_channel,
                             create_cq,
                             destroy_cq,
                             get_cq_event,
                             ack_cq_events,
                             create_qp,
                             modify_qp,
                             destroy_qp,
                             [](ibv_wc_status) { return "an error of the double"; },
                             get_async_event,
                             ack_async_event,
                             [] { return &mlx5; },
                             reg_dmabuf_mr,
                             query_pkey};
  return api;
}

} // namespace shardwire::test::fake
