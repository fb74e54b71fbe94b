#include "shardwire/actors/remote/message_codec.hpp"

#include <cstring>
#include <map>

#include <caf/actor_registry.hpp>

#include "shardwire/actors/inline_actor.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

constexpr size_t largest_actor_message = size_t{1} << 31;

/// Notes the handles of other nodes that CAF meets while it reads a message.
class handle_recorder final : public caf::proxy_registry::backend {
public:
  explicit handle_recorder(caf::actor_system& system) : system_(system) {}

  caf::strong_actor_ptr make_proxy(caf::node_id node, caf::actor_id id) override {
    if (!node) // An empty handle.
      return nullptr;
    seen.emplace_back(std::move(node), id);
    return make_inline_actor(system_, [](caf::mailbox_element_ptr) {});
  }

  void set_last_hop(caf::node_id*) override {}

  expected<caf::mailbox_element_ptr> read(std::string_view bytes) try {
    caf::proxy_registry proxies{system_, *this};
    auto element = compat::load_element(system_, proxies, bytes);
    if (!element)
      return unreadable(compat::describe(element.error()));
    return std::move(*element);
  } catch (const std::exception& problem) {
    return unreadable(problem.what());
  }

  std::vector<std::pair<caf::node_id, caf::actor_id>> seen;

private:
  static unexpected unreadable(const std::string& why) {
    return fail(errc::protocol,
                "a message cannot be read ({}); register its types in both processes, and run one "
                "version of CAF",
                why);
  }

  caf::actor_system& system_;
};

unexpected handle_of_other_route() {
  return fail(errc::invalid_argument,
              "the message holds an actor that was reached through CAF's own connections; send it "
              "over those, or name the actor and use find_actor");
}

} // namespace

message_codec::message_codec(caf::actor_system& system)
    : system_(system), own_node_(compat::serialize_value(system, system.node())) {}

expected<message_codec::saved_message> message_codec::save(caf::mailbox_element& element) const {
  auto bytes = compat::save_element(system_, element);
  if (!bytes)
    return fail(errc::invalid_argument,
                "a message cannot be serialised ({}); register its types with CAF",
                compat::describe(bytes.error()));
  if (bytes->size() > largest_actor_message)
    return fail(errc::limit, "a message is above 2 GiB; expose a tensor, and send its handle");
  SHARDWIRE_TRY(handles, find_handles(*bytes));
  return saved_message{std::move(*bytes), std::move(handles)};
}

/// CAF has no hook for the handles that it writes, and this node's bytes may also be a plain node
/// id or part of a string. So each place that has them gets a node of its own in a copy, and
/// reading that copy shows which of the places are handles.
expected<std::vector<message_codec::handle_site>> message_codec::find_handles(
    const std::string& bytes) const {
  constexpr size_t id_size = sizeof(caf::actor_id);
  std::string marked;
  std::map<caf::node_id, size_t> offsets;
  caf::node_id::default_data::host_id_type no_real_host;
  no_real_host.fill(0xFF);
  for (size_t from = id_size; from < bytes.size();) {
    const auto* found = static_cast<const char*>(
        ::memmem(&bytes[from], bytes.size() - from, own_node_.data(), own_node_.size()));
    if (found == nullptr)
      break;
    if (marked.empty())
      marked = bytes;
    size_t place = found - bytes.data();
    auto marker = caf::make_node_id(static_cast<uint32_t>(offsets.size() + 1), no_real_host);
    marked.replace(place, own_node_.size(), compat::serialize_value(system_, marker));
    offsets[marker] = place - id_size;
    from = place + own_node_.size();
  }
  std::vector<handle_site> handles;
  if (offsets.empty())
    return handles;
  handle_recorder recorder{system_};
  SHARDWIRE_CHECK(recorder.read(marked));
  for (const auto& [node, id] : recorder.seen) {
    if (!offsets.contains(node))
      return handle_of_other_route();
    // Writing a handle has put its actor into the registry.
    handles.push_back({offsets[node], id, system_.registry().get(id)});
  }
  return handles;
}

expected<caf::mailbox_element_ptr> message_codec::load(saved_message saved) const {
  auto& bytes = saved.bytes;
  for (const auto& [offset, id, actor] : saved.handles) {
    auto local = compat::serialize_value(system_, actor ? id : caf::actor_id{0}) + own_node_;
    if (offset > bytes.size() || local.size() > bytes.size() - offset)
      return fail(errc::protocol, "a message cannot be read; run one version of CAF on both sides");
    bytes.replace(offset, local.size(), local);
    system_.registry().put(id, actor);
  }
  handle_recorder recorder{system_};
  auto element = recorder.read(bytes);
  if (element && !recorder.seen.empty())
    return handle_of_other_route();
  return element;
}

} // namespace shardwire
