#include "shardwire/transport/verbs/queue_pair.hpp"

#include <algorithm>
#include <cstring>

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire {
namespace {

constexpr int max_read_depth = 16;
constexpr int max_parts_per_request = 16;

} // namespace

expected<std::shared_ptr<queue_pair>> queue_pair::create(
    const rail_list& rails, uint32_t index, int depth, maker make,
    std::shared_ptr<completion_channel> events) {
  const auto& port = *rails[index];
  const auto& api = port.api;
  SHARDWIRE_CHECK(port.usable);
  auto result = std::make_shared<queue_pair>(rails[index]);
  auto refused = [&] {
    return fail(errc::unavailable, "{} cannot make a queue pair: {}", port.name, errno_text(errno));
  };
  auto* channel = events ? events->get() : nullptr;
  result->events_ = std::move(events);
  // A flush completes every request, signalled or not, and an overrun would be fatal.
  result->completions_ = {api.create_cq(port.context.get(), depth + 1, nullptr, channel, 0),
                          api.destroy_cq};
  if (!result->completions_)
    return refused();
  result->max_local_parts_ =
      std::max(1, std::min({max_parts_per_request, port.limits.max_sge, port.limits.max_sge_rd}));
  ibv_qp_init_attr wanted{};
  wanted.send_cq = wanted.recv_cq = result->completions();
  wanted.cap.max_send_wr = std::max(depth, 1);
  wanted.cap.max_send_sge = depth > 0 ? result->max_local_parts_ : 1;
  wanted.cap.max_recv_wr = wanted.cap.max_recv_sge = 1;
  wanted.qp_type = IBV_QPT_RC;
  result->pair_ = {make != nullptr ? make(port, wanted) : api.create_qp(port.domain.get(), &wanted),
                   api.destroy_qp};
  if (!result->pair_)
    return refused();

  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = port.port;
  attributes.pkey_index = port.pkey_index;
  attributes.qp_access_flags = depth > 0 ? 0 : IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  SHARDWIRE_CHECK(result->modify(
      attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "set up"));
  result->gid_index_ = port.gid.gid_index;
  result->needs_routing_header_ = port.is_ethernet() || port.options.traffic_class != 0 ||
                                  (port.link.flags & IBV_QPF_GRH_REQUIRED) != 0;
  result->address_ = {
      index,
      result->pair_->qp_num,
      static_cast<uint32_t>(random_id() & 0xFFFFFF),
      port.is_ethernet(),
      port.link.lid,
      {reinterpret_cast<const char*>(port.gid.gid.raw), sizeof(ibv_gid)},
      static_cast<uint8_t>(port.link.active_mtu),
      static_cast<uint8_t>(
          std::min({max_read_depth, port.limits.max_qp_init_rd_atom, port.limits.max_qp_rd_atom})),
      port.link.max_msg_sz};
  return result;
}

queue_pair::~queue_pair() {
  if (!pair_)
    return;
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_ERR;
  static_cast<void>(modify(attributes, IBV_QP_STATE, "stop"));
}

expected<void> queue_pair::connect(const queue_pair_address& other) {
  if (other.gid.size() != sizeof(ibv_gid) || other.ethernet != address_.ethernet ||
      other.read_depth == 0 || other.max_message == 0)
    return fail(errc::unavailable, "{} and the peer's port are on different fabrics", rail_->name);
  auto read_depth = std::min(address_.read_depth, other.read_depth);
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RTR;
  attributes.path_mtu = static_cast<ibv_mtu>(std::min(address_.mtu, other.mtu));
  attributes.dest_qp_num = other.number;
  attributes.rq_psn = other.first_packet;
  attributes.max_dest_rd_atomic = read_depth;
  attributes.min_rnr_timer = 12;
  auto& path = attributes.ah_attr;
  path.port_num = rail_->port;
  path.dlid = other.lid;
  bool other_subnet = other.gid.compare(0, 8, address_.gid, 0, 8) != 0;
  path.sl = rail_->options.service_level;
  if (needs_routing_header_ || other_subnet) {
    path.is_global = 1;
    std::memcpy(path.grh.dgid.raw, other.gid.data(), sizeof(ibv_gid));
    path.grh.sgid_index = gid_index_;
    path.grh.hop_limit = 255;
    path.grh.traffic_class = rail_->options.traffic_class;
  }
  SHARDWIRE_CHECK(modify(attributes,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                         "connect"));
  attributes = {};
  attributes.qp_state = IBV_QPS_RTS;
  attributes.timeout = rail_->options.ack_timeout;
  attributes.retry_cnt = attributes.rnr_retry = rail_->options.retry_count;
  attributes.sq_psn = address_.first_packet;
  attributes.max_rd_atomic = read_depth;
  return modify(attributes,
                IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
                "start");
}

expected<void> queue_pair::modify(ibv_qp_attr& attributes, int mask, const char* step) {
  if (int problem = rail_->api.modify_qp(pair_.get(), &attributes, mask); problem != 0)
    return fail(problem == ETIMEDOUT ? errc::deadline : errc::unavailable,
                "{} cannot {} a queue pair: {}", rail_->name, step, errno_text(problem));
  return {};
}

} // namespace shardwire
