#pragma once

#include <memory>

#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#include "shardwire/base/error.hpp"

namespace shardwire {

/// What indirect keys need, mostly from libmlx5.
struct mlx5_api {
  decltype(&::mlx5dv_is_supported) is_supported;
  decltype(&::mlx5dv_open_device) open_device;
  decltype(&::mlx5dv_create_qp) create_qp;
  decltype(&::mlx5dv_create_mkey) create_mkey;
  decltype(&::mlx5dv_destroy_mkey) destroy_mkey;
  decltype(&::mlx5dv_qp_ex_from_ibv_qp_ex) qp_ex_from_ibv_qp_ex;
  decltype(&::ibv_qp_to_qp_ex) qp_to_qp_ex;
};

/// libibverbs, loaded at run time so that one binary runs with and without it.
/// Posting and polling are inline functions that dispatch through the context, and need no entry.
struct verbs_api {
  decltype(&::ibv_is_fork_initialized) is_fork_initialized;
  decltype(&::ibv_fork_init) fork_init;
  decltype(&::ibv_get_device_list) get_device_list;
  decltype(&::ibv_free_device_list) free_device_list;
  decltype(&::ibv_open_device) open_device;
  decltype(&::ibv_close_device) close_device;
  decltype(&::ibv_query_device) query_device;
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*);
  decltype(&::_ibv_query_gid_ex) query_gid_ex;
  decltype(&::ibv_alloc_pd) alloc_pd;
  decltype(&::ibv_dealloc_pd) dealloc_pd;
  ibv_mr* (*reg_mr)(ibv_pd*, void*, size_t, int);
  decltype(&::ibv_dereg_mr) dereg_mr;
  decltype(&::ibv_create_comp_channel) create_comp_channel;
  decltype(&::ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&::ibv_create_cq) create_cq;
  decltype(&::ibv_destroy_cq) destroy_cq;
  decltype(&::ibv_get_cq_event) get_cq_event;
  decltype(&::ibv_ack_cq_events) ack_cq_events;
  decltype(&::ibv_create_qp) create_qp;
  decltype(&::ibv_modify_qp) modify_qp;
  decltype(&::ibv_destroy_qp) destroy_qp;
  decltype(&::ibv_wc_status_str) wc_status_str;
  decltype(&::ibv_get_async_event) get_async_event;
  decltype(&::ibv_ack_async_event) ack_async_event;
  const mlx5_api* (*load_mlx5)(); ///< Null where libmlx5 is missing.
  decltype(&::ibv_reg_dmabuf_mr) reg_dmabuf_mr;
  decltype(&::ibv_query_pkey) query_pkey;

  static expected<const verbs_api*> load();

  /// Makes `load` give another table, or with null the library's again. For tests.
  static void substitute(const verbs_api* table);
};

inline int access_flags(bool writable) {
  return IBV_ACCESS_REMOTE_READ | (writable ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : 0);
}

/// Owns a verbs object, which one of the table's functions destroys.
template <class T>
using verbs_ptr = std::unique_ptr<T, int (*)(T*)>;

} // namespace shardwire
