#include "shardwire/actors/buffers/buffer_actor.hpp"

#include <map>

#include "shardwire/actors/await.hpp"
#include "shardwire/actors/buffers/registration_actor.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

/// The buffer actor. It runs on CAF's scheduler, and each handle that it advertises has a live
/// buffer.
class buffer_holder final : public buffer_actor::base {
public:
  buffer_holder(caf::actor_config& config, registration_actor registration)
      : buffer_actor::base(config), registration_(std::move(registration)) {}

  const char* name() const override { return "shardwire.buffers"; }
  void on_exit() override { held_.clear(); }

  behavior_type make_behavior() override {
    return {
        [this](caf::put_atom, const held_tensors& tensors) -> caf::result<caf::ok_atom> {
          return put(tensors);
        },
        [this](caf::get_atom) { return advertise(); },
        [this](caf::get_atom, const std::string& name) -> caf::result<handle> {
          auto found = held_.find(name);
          if (found == held_.end())
            return unknown(name);
          return found->second.exposed.handle();
        },
        [this](caf::delete_atom, const std::string& name) -> caf::result<caf::ok_atom> {
          if (held_.erase(name) == 0)
            return unknown(name);
          return caf::ok_atom_v;
        },
    };
  }

private:
  struct entry {
    explicit entry(buffer opened) : exposed(std::move(opened)) {}
    entry(const entry&) = delete;
    ~entry() { exposed.drop(); } // Now, even if a finished future still has a copy.

    buffer exposed;
    manifest bindings;
  };

  static caf::error unknown(const std::string& name) {
    return to_caf(
        {errc::not_found, "the buffer actor holds no tensor of this name; put it first", {}, name});
  }

  caf::response_promise put(const held_tensors& tensors) {
    std::vector<std::pair<view, buffer_options>> exposures;
    exposures.reserve(tensors.size());
    for (const auto& one : tensors)
      exposures.emplace_back(one.memory,
                             buffer_options{one.rights, one.name, one.on_write, one.stream});
    auto answer = make_response_promise();
    await(this, expose_all(registration_, std::move(exposures)),
          [this, tensors, answer](const expected<std::vector<buffer>>& buffers) mutable {
            auto kept = buffers.and_then([&](const auto& opened) { return keep(tensors, opened); });
            kept ? answer.deliver(caf::ok_atom_v) : answer.deliver(to_caf(kept.error()));
          });
    return answer;
  }

  expected<void> keep(const held_tensors& tensors, const std::vector<buffer>& buffers) {
    std::map<std::string, entry> added;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& one = tensors[i];
      const auto& memory = buffers[i].handle().geometry();
      auto [position, is_new] = added.try_emplace(one.name, buffers[i]);
      if (!is_new)
        return fail_tensor(errc::invalid_argument, one.name,
                           "two tensors in this message have this name; rename one");
      auto part = one.part ? *one.part : *shard_of(memory.shape, {}, {}, 0);
      SHARDWIRE_CHECK(bind_shard(position->second.bindings, one.name,
                                 one.part ? one.global_shape : memory.shape, part, 0, memory));
    }
    added.merge(held_);
    held_ = std::move(added);
    return {};
  }

  advertisement advertise() const {
    advertisement result;
    for (const auto& [name, one] : held_) {
      for (const auto& part : one.bindings)
        result.bindings.emplace_back(part).buffer = result.handles.size();
      result.handles.push_back(one.exposed.handle());
    }
    return result;
  }

  registration_actor registration_;
  std::map<std::string, entry> held_;
};

} // namespace

buffer_actor spawn_buffer_actor(caf::actor_system& system, const registration_actor& registration) {
  return system.spawn<buffer_holder, caf::hidden>(registration);
}

} // namespace shardwire
