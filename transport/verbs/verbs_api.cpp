#include "shardwire/transport/verbs/verbs_api.hpp"

#include <dlfcn.h>

#include "shardwire/tensor/fail.hpp"

namespace shardwire {
namespace {

expected<verbs_api> open_library() {
  void* library = ::dlopen("libibverbs.so.1", RTLD_NOW);
  if (library == nullptr)
    return fail(errc::unavailable,
                "libibverbs is not installed (Debian: libibverbs1 and ibverbs-providers)");
  verbs_api api{};
  const char* missing = nullptr;
  auto bind = [&]<class F>(F*& function, const char* name) {
    function = reinterpret_cast<F*>(::dlsym(library, name));
    if (function == nullptr)
      missing = name;
  };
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
  bind(api.reg_mr, "ibv_reg_mr");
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
  if (missing != nullptr)
    return fail(errc::unavailable, "libibverbs has no {} (rdma-core 35 or later is needed)",
                missing);
  // It hides registered pages from forked children, the heap around them included, so it is only
  // for kernels that do not copy pinned pages on fork.
  if (api.is_fork_initialized() == IBV_FORK_DISABLED)
    api.fork_init();
  return api;
}

} // namespace

expected<const verbs_api*> verbs_api::load() {
  static const auto* loaded = new expected<verbs_api>{open_library()}; // Outlives every engine.
  SHARDWIRE_CHECK(*loaded);
  return &**loaded;
}

} // namespace shardwire
