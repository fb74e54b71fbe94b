#pragma once

#include "shardwire/transport/verbs/gpu_registrar.hpp"

namespace shardwire {

struct verbs_registration final : registration {
  /// The rail must be one of the chosen, or one to which the registration has been extended.
  uint32_t local_key(uint32_t rail) const;
  bool is_on_spare(uint32_t rail) const;

  memory_range range;
  rail_list rails;
  std::shared_ptr<const void> room_in_window;
  std::vector<verbs_ptr<ibv_mr>> regions;
  mutable std::mutex mutex;
  mutable std::map<uint32_t, verbs_ptr<ibv_mr>> on_spare_rails;
};

/// Registers memory with the chosen rails, and on demand with a spare one. Thread-safe.
class verbs_registrar {
public:
  /// The first `chosen` of the rails are the chosen ones.
  verbs_registrar(const backend_context& context, rail_list rails, size_t chosen)
      : gpu_(context), rails_(std::move(rails)), chosen_(chosen) {}

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range);

  /// Lets this process's own requests use the memory on a spare rail. Peers get no key for it.
  expected<void> extend(const verbs_registration& made, uint32_t spare_rail);

  /// On the loop.
  void close() { gpu_.close(); }

private:
  expected<std::unique_ptr<registration>> register_on_chosen(const memory_range& range,
                                                             bool writable);
  expected<verbs_ptr<ibv_mr>> register_on(const rail& port, const memory_range& range,
                                          bool writable);

  gpu_registrar gpu_;
  rail_list rails_;
  size_t chosen_;
};

} // namespace shardwire
