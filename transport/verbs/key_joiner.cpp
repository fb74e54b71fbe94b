#include "shardwire/transport/verbs/key_joiner.hpp"

#include <thread>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

/// A list takes 16 bytes an entry, in the queue pair's inline data plus 4 bytes.
constexpr size_t max_entries = 32;
constexpr uint32_t inline_bytes = max_entries * 16 - 4;
/// rdma-core before 61 miscounts longer keys.
constexpr int64_t max_key_bytes = INT32_MAX;
constexpr auto bind_timeout = std::chrono::seconds{2};

ibv_qp* make_binding_pair(const rail& port, const ibv_qp_init_attr& plain) {
  ibv_qp_init_attr_ex wanted{};
  wanted.send_cq = plain.send_cq;
  wanted.recv_cq = plain.recv_cq;
  wanted.cap = plain.cap;
  wanted.cap.max_inline_data = inline_bytes;
  wanted.qp_type = plain.qp_type;
  wanted.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  wanted.pd = port.domain.get();
  wanted.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE;
  mlx5dv_qp_init_attr extras{};
  extras.comp_mask =
      MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS | MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
  extras.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
  extras.send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST;
  return port.mlx5->create_qp(port.context.get(), &wanted, &extras);
}

} // namespace

struct key_joiner::key_set {
  std::vector<pin::part> parts; // First, so that the registrations outlive the keys.
  std::vector<verbs_ptr<mlx5dv_mkey>> keys;
};

expected<std::unique_ptr<key_joiner>> key_joiner::create(const rail_list& rails) {
  auto result = std::make_unique<key_joiner>();
  result->rails_ = rails;
  for (uint32_t index = 0; index < rails.size(); ++index) {
    if (rails[index]->mlx5 == nullptr)
      return fail(errc::unavailable, "{} is not an mlx5 NIC with DEVX", rails[index]->name);
    SHARDWIRE_TRY(pair, queue_pair::create(rails, index, 0, make_binding_pair));
    SHARDWIRE_CHECK(pair->connect(pair->address()));
    result->pairs_.push_back(std::move(pair));
  }
  return result;
}

expected<joined_key> key_joiner::join(const pin& memory, size_t backend) {
  layout parts;
  for (const auto& part : memory.parts)
    parts.emplace_back(part.home.get(), part.range);
  // Out to the ends of the registrations, so that neighbouring tensors can share the key.
  address_range wide{parts.front().first->range.begin, parts.back().first->range.end};
  if (wide.size() <= max_key_bytes) {
    parts.front().second.begin = wide.begin;
    parts.back().second.end = wide.end;
  }
  if (memory.range.size() > max_key_bytes || parts.size() > max_entries)
    return fail(errc::limit, "a tensor spans more than 2 GiB or {} registrations", max_entries);
  std::lock_guard lock{mutex_};
  std::erase_if(made_, [](const auto& entry) { return entry.second.expired(); });
  auto keys = made_[parts].lock();
  if (!keys) {
    SHARDWIRE_TRY(fresh, make_keys(memory, parts, backend));
    made_[parts] = keys = fresh;
  }
  // Addresses under an indirect key count from zero.
  extent whole{static_cast<uint64_t>(memory.range.begin - parts.front().second.begin),
               static_cast<uint64_t>(memory.range.size())};
  for (const auto& key : keys->keys)
    whole.keys.push_back(key->rkey);
  return joined_key{std::move(whole), std::move(keys)};
}

expected<std::shared_ptr<const key_joiner::key_set>> key_joiner::make_keys(const pin& memory,
                                                                           const layout& parts,
                                                                           size_t backend) {
  if (pairs_.empty())
    return fail(errc::unavailable, "an earlier key could not be bound");
  auto result = std::make_shared<key_set>(key_set{memory.parts});
  for (size_t index = 0; index < rails_.size(); ++index) {
    const auto& port = *rails_[index];
    std::vector<ibv_sge> entries;
    for (const auto& [home, range] : parts)
      entries.push_back({reinterpret_cast<uintptr_t>(range.begin),
                         static_cast<uint32_t>(range.size()),
                         (*home->registrations[backend])->local_keys[index]});
    mlx5dv_mkey_init_attr wanted{port.domain.get(), MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT,
                                 static_cast<uint16_t>(entries.size())};
    auto& key = result->keys.emplace_back(port.mlx5->create_mkey(&wanted), port.mlx5->destroy_mkey);
    if (!key)
      return fail(errc::limit, "{} gives no indirect key: {}", port.name, errno_text(errno));
    if (auto bound = bind(index, *key, entries,
                          memory.usable_by(backend, access_rights::read_write).has_value());
        !bound) {
      pairs_.clear();
      return unexpected{bound.error()};
    }
  }
  return result;
}

expected<void> key_joiner::bind(size_t rail, mlx5dv_mkey& key, std::vector<ibv_sge>& entries,
                                bool writable) {
  const auto& port = *rails_[rail];
  auto* pair = port.mlx5->qp_to_qp_ex(pairs_[rail]->get());
  ibv_wr_start(pair);
  pair->wr_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
  mlx5dv_wr_mr_list(port.mlx5->qp_ex_from_ibv_qp_ex(pair), &key, access_flags(writable),
                    entries.size(), entries.data());
  if (int problem = ibv_wr_complete(pair); problem != 0)
    return fail(errc::io, "{} refused to bind an indirect key: {}", port.name, errno_text(problem));
  auto deadline = std::chrono::steady_clock::now() + bind_timeout;
  ibv_wc done{};
  int count = 0;
  while ((count = ibv_poll_cq(pairs_[rail]->completions(), 1, &done)) == 0 &&
         std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds{20});
  if (count != 1 || done.status != IBV_WC_SUCCESS)
    return fail(errc::io, "{} could not bind an indirect key: {}", port.name,
                count == 1 ? port.api.wc_status_str(done.status) : "no completion came");
  return {};
}

} // namespace shardwire
