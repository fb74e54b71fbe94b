#include "shardwire/runtime/member/volume_actor.hpp"

namespace shardwire {
namespace {

/// The built-in mesh actor that keeps one volume of a store open for as long as it lives.
class hosted_volume {
public:
  hosted_volume(const actor_context& context, const json& arguments)
      : volume_(detail::or_refuse(context.wire.make_volume(detail::read_argument<int64_t>(
            context.wire, "capacity", member(arguments, "capacity"))))) {}

  volume_handle handle() const { return volume_.handle(); }

private:
  store_volume volume_;
};

} // namespace

void add_volume_actor(actor_types& types) {
  if (!types.by_name.contains("store_volume"))
    types.add<hosted_volume>("store_volume").endpoint("volume_handle", &hosted_volume::handle);
}

} // namespace shardwire
