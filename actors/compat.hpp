#pragma once

// Every call that differs between CAF 0.17 and CAF 1.x. Only a test may also check the version.

#include <string>
#include <string_view>
#include <utility>

#include <caf/all.hpp>

// CAF 1.1 defines CAF_VERSION as an octal 0100, so only the major version can be trusted.
#define SHARDWIRE_CAF_1 (CAF_MAJOR_VERSION >= 1)

namespace shardwire::compat {

/// Whether an inspector is the one of `to_string`.
template <class Inspector>
inline constexpr bool is_printer =
    std::is_same_v<Inspector, caf::detail::stringification_inspector>;

#if SHARDWIRE_CAF_1

using execution_context = caf::scheduler;
using enqueue_result = bool;

/// One entry of a typed actor's interface.
template <class Reply, class... Arguments>
using signature = caf::result<Reply>(Arguments...);

/// The base of an actor that has no mailbox.
class mailbox_free_actor : public caf::actor_proxy {
public:
  using caf::actor_proxy::actor_proxy;

  bool enqueue(caf::mailbox_element_ptr element, execution_context*) final {
    receive(std::move(element));
    return true;
  }

  virtual void receive(caf::mailbox_element_ptr element) = 0;

private:
  void force_close_mailbox() final {}
};

inline caf::mailbox_element_ptr make_element(caf::strong_actor_ptr sender, caf::message_id id,
                                             caf::message content) {
  return caf::make_mailbox_element(std::move(sender), id, std::move(content));
}

inline caf::message content_of(caf::mailbox_element& element) {
  return element.content();
}

inline void unlink(caf::abstract_actor& actor, const caf::actor_addr& other) {
  actor.unlink_from(other);
}

/// For a value whose serialisation cannot fail.
template <class T>
std::string serialize_value(caf::actor_system& system, const T& value) {
  caf::byte_buffer bytes;
  static_cast<void>(caf::binary_serializer{system, bytes}.apply(value));
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Everything but the sender and the message id.
inline caf::expected<std::string> save_element(caf::actor_system& system,
                                               caf::mailbox_element& element) {
  caf::byte_buffer bytes;
  caf::binary_serializer sink{system, bytes};
  if (!sink.apply(element.payload))
    return sink.get_error() ? sink.get_error() : caf::make_error(caf::sec::unsafe_type);
  return std::string{reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline caf::expected<caf::mailbox_element_ptr> load_element(caf::actor_system& system,
                                                            caf::proxy_registry& proxies,
                                                            std::string_view bytes) {
  auto restore = caf::detail::scope_guard{[before = caf::proxy_registry::current()]() noexcept {
    caf::proxy_registry::current(before);
  }};
  caf::proxy_registry::current(&proxies);
  caf::binary_deserializer source{system, bytes.data(), bytes.size()};
  caf::message content;
  if (!source.apply(content))
    return source.get_error() ? source.get_error() : caf::make_error(caf::sec::invalid_argument);
  return make_element(nullptr, caf::make_message_id(), std::move(content));
}

inline std::string describe(const caf::error& failure) {
  return to_string(failure);
}

template <class Self, class Handle, class Timeout, class... Ts>
auto request(Self& self, const Handle& receiver, Timeout timeout, Ts&&... values) {
  return self->mail(std::forward<Ts>(values)...).request(receiver, timeout);
}

/// Describes the first id of the block that another type has taken. Empty if there is none.
template <class Block, caf::type_id_t Id = Block::begin>
std::string clash_of_type_ids() {
  if constexpr (Id == Block::end) {
    return {};
  } else {
    auto taken = caf::query_type_name(Id);
    if (taken.empty() || taken == caf::type_name_by_id_v<Id>)
      return clash_of_type_ids<Block, Id + 1>();
    return "CAF type id " + std::to_string(Id) + " belongs to " + std::string{taken};
  }
}

/// Leaves out a block that clashes, since CAF would abort.
template <class Block, class Middleman>
void register_types(caf::actor_system_config&) {
  caf::core::init_global_meta_objects();
  Middleman::init_global_meta_objects();
  if (clash_of_type_ids<Block>().empty())
    caf::init_global_meta_objects<Block>();
}

template <class T>
bool has_type(caf::actor_system&) {
  return !caf::query_type_name(caf::type_id_v<T>).empty();
}

inline void use_quiet_scheduler(caf::actor_system_config& config) {
  config.set("caf.scheduler.policy", "sharing");
  config.set("caf.scheduler.max-threads", 2);
  config.set("caf.middleman.workers", 0);
  config.set("caf.middleman.heartbeat-interval", caf::timespan{0});
}

/// Inspects a value as the bytes that `save` makes and `load` takes back.
template <class Inspector, class Save, class Load>
bool inspect_bytes(Inspector& inspector, Save save, Load load) {
  return inspector.apply(save, [&](std::string bytes) { return load(bytes); });
}

template <class Inspector>
bool print(Inspector& printer, std::string_view type, const std::string& fields) {
  return printer.value(std::string{type} + fields);
}

/// The handlers, and one more for exit messages.
template <class Handler>
caf::behavior with_exit_handler(caf::scheduled_actor*, const caf::message_handler& handlers,
                                Handler exit) {
  return handlers.or_else(std::move(exit));
}

#else

using execution_context = caf::execution_unit;
using enqueue_result = void;

/// One entry of a typed actor's interface.
template <class Reply, class... Arguments>
using signature = typename caf::replies_to<Arguments...>::template with<Reply>;

/// The base of an actor that has no mailbox.
class mailbox_free_actor : public caf::actor_proxy {
public:
  using caf::actor_proxy::actor_proxy;
  using caf::actor_proxy::enqueue;

  void enqueue(caf::mailbox_element_ptr element, execution_context*) final {
    receive(std::move(element));
  }

  virtual void receive(caf::mailbox_element_ptr element) = 0;
};

inline caf::mailbox_element_ptr make_element(caf::strong_actor_ptr sender, caf::message_id id,
                                             caf::message content) {
  return caf::make_mailbox_element(std::move(sender), id, {}, std::move(content));
}

inline caf::message content_of(caf::mailbox_element& element) {
  return element.move_content_to_message();
}

inline void unlink(caf::abstract_actor& actor, const caf::actor_addr& other) {
  if (auto* linkable = dynamic_cast<caf::monitorable_actor*>(&actor))
    linkable->unlink_from(other);
}

/// For a value whose serialisation cannot fail.
template <class T>
// NOLINTNEXTLINE(performance-unnecessary-value-param): CAF 0.17 serialises only mutable values.
std::string serialize_value(caf::actor_system& system, T value) {
  std::vector<char> bytes;
  static_cast<void>(caf::binary_serializer{system, bytes}(value));
  return {bytes.data(), bytes.size()};
}

/// Everything but the sender and the message id.
inline caf::expected<std::string> save_element(caf::actor_system& system,
                                               caf::mailbox_element& element) {
  std::vector<char> bytes;
  caf::binary_serializer sink{system, bytes};
  if (auto failure = sink(element.stages))
    return failure;
  if (auto failure = caf::message::save(sink, element.content()))
    return failure;
  return std::string{bytes.data(), bytes.size()};
}

inline caf::expected<caf::mailbox_element_ptr> load_element(caf::actor_system& system,
                                                            caf::proxy_registry& proxies,
                                                            std::string_view bytes) {
  caf::scoped_execution_unit context{&system};
  context.proxy_registry_ptr(&proxies);
  caf::binary_deserializer source{&context, bytes.data(), bytes.size()};
  caf::mailbox_element::forwarding_stack stages;
  caf::message content;
  if (auto failure = source(stages, content))
    return failure;
  return caf::make_mailbox_element(nullptr, caf::make_message_id(), std::move(stages),
                                   std::move(content));
}

inline std::string describe(const caf::error& failure) {
  if (failure.category() == caf::atom("system"))
    return caf::actor_system_config::render_sec(failure.code(), {}, failure.context());
  if (failure.category() == caf::atom("exit"))
    return caf::actor_system_config::render_exit_reason(failure.code(), {}, failure.context());
  return to_string(failure);
}

template <class Self, class Handle, class Timeout, class... Ts>
auto request(Self& self, const Handle& receiver, Timeout timeout, Ts&&... values) {
  return self->request(receiver, timeout, std::forward<Ts>(values)...);
}

/// This version knows types by their names, so ids cannot clash.
template <class Block>
std::string clash_of_type_ids() {
  return {};
}

template <class Block, class Middleman>
void register_types(caf::actor_system_config& config) {
  config.add_message_types<Block>();
}

template <class T>
bool has_type(caf::actor_system& system) {
  return system.config().type_names_by_rtti.contains(typeid(T));
}

inline void use_quiet_scheduler(caf::actor_system_config& config) {
  config.set("scheduler.policy", caf::atom("sharing"));
  config.set("scheduler.max-threads", 2);
  config.set("middleman.workers", 0);
}

/// Inspects a value as the bytes that `save` makes and `load` takes back.
template <class Inspector, class Save, class Load>
typename Inspector::result_type inspect_bytes(Inspector& inspector, Save save, Load load) {
  std::string bytes = Inspector::reads_state ? save() : std::string{};
  return inspector(bytes, caf::meta::load_callback([&]() -> caf::error {
                     return load(bytes) ? caf::error{}
                                        : caf::make_error(caf::sec::invalid_argument);
                   }));
}

template <class Inspector>
void print(Inspector& printer, const char* type, const std::string& fields) {
  printer(type + fields);
}

/// The handlers, and one more for exit messages.
template <class Handler>
caf::behavior with_exit_handler(caf::scheduled_actor* self, const caf::message_handler& handlers,
                                Handler exit) {
  self->set_exit_handler(std::move(exit));
  return handlers;
}

#endif

} // namespace shardwire::compat
