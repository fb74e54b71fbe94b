#include "shardwire/transport/engine/engine_core.hpp"

#include <unistd.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire {

namespace {

/// Host memory that GPUs can reach. No user gets more than a quarter of it.
std::shared_ptr<staging_pool> make_pinned_pool(int64_t budget, std::shared_ptr<gpu_ledger> ledger) {
  const int64_t page = ::getpagesize();
  auto size = std::clamp<int64_t>(budget / (4 * staging_pool::window) / page * page, page, 8 << 20);
  auto count = std::max<int64_t>(budget / size, 1);
  return std::make_shared<staging_pool>(
      size, count, std::max<int64_t>(count / 4, 1),
      [ledger = std::move(ledger)](device_context home, int64_t bytes) {
        return home.allocate_on_host(bytes).then([ledger, bytes](const cuda::pinned_memory& made) {
          ledger->add_staging_bytes(bytes);
          return expected<slot_memory>{{made.host, made.on_device}};
        });
      },
      staging_pool::window);
}

} // namespace

engine_core::engine_core(settings chosen, std::shared_ptr<event_loop> started,
                         std::shared_ptr<logger> made)
    : options(std::move(chosen)),
      loop(std::move(started)),
      log(std::move(made)),
      segments(std::make_shared<segment_map>(
          [this](const memory_range& range) { return register_everywhere(backends, range); },
          options.registration_budget, log)),
      own_slots(make_pinned_pool(options.staging_budget / 2, gpu)),
      lent_slots(make_pinned_pool(options.staging_budget / 2, gpu)) {}

future<pin_list> engine_core::pin_all(std::vector<view> tensors) const {
  pin_list known;
  for (const auto& one : tensors)
    if (!known.emplace_back(segments->find(one)))
      return registrar(std::move(tensors));
  return future<pin_list>::of(std::move(known));
}

expected<void> engine_core::check_exposure(const view& tensor, const buffer_options& options) {
  SHARDWIRE_CHECK(check_name(options.name));
  auto hull =
      options.rights == access_rights::read_write ? check_writable(tensor) : check_readable(tensor);
  if (!hull)
    return fail_tensor(hull.error().code, options.name, "{}", hull.error().cause);
  if (tensor.owner.use_count() == 0 && hull->size() > 0)
    return fail_tensor(errc::invalid_argument, options.name,
                       "its memory must outlive transfers that are under way; set view::owner");
  if (auto home = cuda::context_of(tensor); !home)
    return fail_tensor(home.error().code, options.name, "{}", home.error().cause);
  return {};
}

expected<buffer> engine_core::expose(const view& tensor, const buffer_options& chosen,
                                     const expected<std::shared_ptr<const pin>>& memory) const {
  auto result =
      memory.and_then([&](const auto& held) { return buffers->add(tensor, held, chosen); });
  if (!result)
    result.error().tensor = chosen.name;
  return result;
}

expected<pin_list> all_or_none(const std::vector<expected<std::shared_ptr<const pin>>>& pins) {
  pin_list all;
  all.reserve(pins.size());
  for (const auto& one : pins) {
    SHARDWIRE_CHECK(one);
    all.push_back(*one);
  }
  return all;
}

} // namespace shardwire
