#include "shardwire/transport/verbs/verbs_api.hpp"

#include <dlfcn.h>

#include <atomic>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/rdma/symbol_binder.hpp"

namespace shardwire {
namespace {

std::atomic<const verbs_api*> substituted = nullptr;

const mlx5_api* open_mlx5() {
  static mlx5_api api{};
  symbol_binder bind{::dlopen("libmlx5.so.1", RTLD_NOW)};
  if (bind.library == nullptr)
    return nullptr;
  bind(api.is_supported, "mlx5dv_is_supported");
  bind(api.open_device, "mlx5dv_open_device");
  bind(api.create_qp, "mlx5dv_create_qp");
  bind(api.create_mkey, "mlx5dv_create_mkey");
  bind(api.destroy_mkey, "mlx5dv_destroy_mkey");
  bind(api.qp_ex_from_ibv_qp_ex, "mlx5dv_qp_ex_from_ibv_qp_ex");
  bind(api.qp_to_qp_ex, "ibv_qp_to_qp_ex");
  return bind.missing == nullptr ? &api : nullptr;
}

expected<verbs_api> open_library() {
  void* library = ::dlopen("libibverbs.so.1", RTLD_NOW);
  if (library == nullptr)
    return fail(errc::unavailable,
                "libibverbs is not installed (Debian: libibverbs1 and ibverbs-providers)");
  verbs_api api{};
  api.load_mlx5 = [] {
    static const auto* loaded = open_mlx5();
    return loaded;
  };
  symbol_binder bind{library};
  bind(api.is_fork_initialized, "ibv_is_fork_initialized");
  bind(api.fork_init, "ibv_fork_init");
  bind(api.get_device_list, "ibv_get_device_list");
  bind(api.free_device_list, "ibv_free_device_list");
  bind(api.open_device, "ibv_open_device");
  bind(api.close_device, "ibv_close_device");
  bind(api.query_device, "ibv_query_device");
  bind(api.query_port, "ibv_query_port");
  bind(api.query_gid_ex, "_ibv_query_gid_ex");
  bind(api.alloc_pd, "ibv_alloc_pd");
  bind(api.dealloc_pd, "ibv_dealloc_pd");
  // Only this form drops optional flags, such as relaxed ordering, on a kernel that lacks them.
  static decltype(&::ibv_reg_mr_iova2) reg_mr_iova2 = nullptr;
  bind(reg_mr_iova2, "ibv_reg_mr_iova2");
  api.reg_mr = [](ibv_pd* domain, void* base, size_t size, int rights) {
    return reg_mr_iova2(domain, base, size, reinterpret_cast<uintptr_t>(base), rights);
  };
  bind(api.query_pkey, "ibv_query_pkey");
  bind(api.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  bind(api.dereg_mr, "ibv_dereg_mr");
  bind(api.create_comp_channel, "ibv_create_comp_channel");
  bind(api.destroy_comp_channel, "ibv_destroy_comp_channel");
  bind(api.create_cq, "ibv_create_cq");
  bind(api.destroy_cq, "ibv_destroy_cq");
  bind(api.get_cq_event, "ibv_get_cq_event");
  bind(api.ack_cq_events, "ibv_ack_cq_events");
  bind(api.create_qp, "ibv_create_qp");
  bind(api.modify_qp, "ibv_modify_qp");
  bind(api.destroy_qp, "ibv_destroy_qp");
  bind(api.wc_status_str, "ibv_wc_status_str");
  bind(api.get_async_event, "ibv_get_async_event");
  bind(api.ack_async_event, "ibv_ack_async_event");
  if (bind.missing != nullptr)
    return fail(errc::unavailable, "libibverbs has no {} (rdma-core 35 or later is needed)",
                bind.missing);
  // It hides registered pages from forked children, the heap around them included, so it is only
  // for kernels that do not copy pinned pages on fork.
  if (api.is_fork_initialized() == IBV_FORK_DISABLED)
    api.fork_init();
  return api;
}

} // namespace

void verbs_api::substitute(const verbs_api* table) {
  substituted = table;
}

expected<const verbs_api*> verbs_api::load() {
  if (const auto* table = substituted.load())
    return table;
  static const auto* loaded = new expected<verbs_api>{open_library()}; // Outlives every engine.
  SHARDWIRE_CHECK(*loaded);
  return &**loaded;
}

} // namespace shardwire
