#include "shardwire/runtime/member/tensor_actor.hpp"

#include <numeric>

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/member/numbers.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {
namespace {

/// The built-in mesh actor that keeps named tensors, and hands out their handles.
class tensor_actor {
public:
  explicit tensor_actor(const actor_context& context) : wire_(context.wire) {}

  /// With no `fill`, the elements count up from 0.
  expected<handle> create(const std::string& name, const dims& shape,
                          const std::optional<std::string>& type, std::optional<double> fill) {
    SHARDWIRE_TRY(parsed, parse_dtype(type.value_or("f32")));
    SHARDWIRE_TRY(tensor, allocate_shareable(parsed, shape));
    SHARDWIRE_CHECK(write_numbers(
        tensor, [&](int64_t index) { return fill.value_or(static_cast<double>(index)); }));
    return keep(name, tensor);
  }

  expected<handle> copy(const std::string& name, const handle& from) {
    SHARDWIRE_TRY(tensor, fetch(from));
    return keep(name, tensor);
  }

  expected<double> sum(const handle& from) {
    SHARDWIRE_TRY(numbers, fetch(from).and_then(read_numbers));
    return std::accumulate(numbers.begin(), numbers.end(), 0.0);
  }

  expected<handle> find(const std::string& name) const {
    if (!held_.contains(name))
      return fail_tensor(errc::not_found, name, "it holds no such tensor; create one");
    return held_.at(name).handle();
  }

  expected<void> drop(const std::string& name) {
    return find(name).map([&](const auto&) { held_.erase(name); });
  }

private:
  expected<view> fetch(const handle& from) const {
    SHARDWIRE_TRY(tensor, allocate_shareable(from.geometry().type, from.geometry().shape));
    SHARDWIRE_CHECK(wire_.read(from, tensor).get());
    return tensor;
  }

  expected<handle> keep(const std::string& name, const view& tensor) {
    SHARDWIRE_TRY(opened,
                  wire_.expose(tensor, {.rights = access_rights::read_write, .name = name}).get());
    return (held_[name] = opened).handle();
  }

  runtime_ref wire_;
  std::map<std::string, buffer> held_;
};

} // namespace

void add_tensor_actor(actor_types& types) {
  if (!types.by_name.contains("tensors"))
    types.add<tensor_actor>("tensors")
        .endpoint("create", &tensor_actor::create, "name", "shape", "dtype", "fill")
        .endpoint("copy", &tensor_actor::copy, "name", "from")
        .endpoint("sum", &tensor_actor::sum, "from")
        .endpoint("handle", &tensor_actor::find, "name")
        .endpoint("drop", &tensor_actor::drop, "name");
}

} // namespace shardwire
