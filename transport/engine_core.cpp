#include "shardwire/transport/engine_core.hpp"

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire {

engine_core::engine_core(settings chosen, std::shared_ptr<event_loop> started,
                         std::shared_ptr<logger> made)
    : options(std::move(chosen)),
      loop(std::move(started)),
      log(std::move(made)),
      segments(std::make_shared<segment_map>(
          [this](const memory_range& range) { return register_everywhere(backends, range); },
          options.registration_budget, log)) {}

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
