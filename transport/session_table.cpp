#include "shardwire/transport/session_table.hpp"

#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/wire.hpp"

namespace shardwire {
namespace {

using reply_future = future<service_reply>;

struct service_session final : session, std::enable_shared_from_this<service_session> {
  /// Replies leave in order, though one may wait for a GPU.
  void reply(const reply_future& answer, const std::shared_ptr<event_loop>& loop) {
    unsent.push_back(answer);
    if (!answer.done())
      answer.on_done([self = shared_from_this(), loop](const auto&) {
        loop->post([self] { self->send_ready(); });
      });
    send_ready();
  }

  void send_ready() {
    for (; !unsent.empty() && unsent.front().done(); unsent.pop_front())
      control->send(control_type::reply,
                    encode(unsent.front().get().value_or(service_reply{errc::unknown_outcome})));
  }

  void revoke(uint64_t) override {}
  void close() override {
    auto kept = control; // Its handlers own this session.
    kept->close();
  }

  std::shared_ptr<control_connection> control;
  std::deque<reply_future> unsent;
};

} // namespace

void session_table::open(const backend_context& context, const backend_list& backends) {
  buffers_ = &context.buffers;
  for (const auto& one : backends)
    context.door.serve(std::string{one->name()}, [this, one](connection accepted) {
      auto id = accepted.id;
      add(id, one->serve(std::move(accepted)));
    });
  context.door.serve(
      std::string{service_purpose}, [this, &loop = context.loop](connection accepted) {
        auto opened = std::make_shared<service_session>();
        opened->control = std::make_shared<control_connection>(loop, std::move(accepted.socket));
        opened->control->start(
            [this, opened, &loop, peer = accepted.peer](control_message& request) {
              auto reply = answer(request, peer);
              if (reply)
                opened->reply(*reply, loop.shared_from_this());
              return reply.has_value();
            },
            [](const error&) {});
        add(accepted.id, opened);
      });
}

void session_table::add(uint64_t id, const std::shared_ptr<session>& opened) {
  std::erase_if(sessions_, [](const auto& entry) { return entry.second.expired(); });
  sessions_[id] = opened;
}

std::optional<reply_future> session_table::answer(const control_message& request, uint64_t peer) {
  const auto& [type, payload, file] = request;
  std::vector<buffer_name> names;
  if (std::vector<uint64_t> ids; type == control_type::fence && decode(payload, ids))
    return fence(ids);
  if (type == control_type::check && decode(payload, names))
    return reply_future::of(check(names));
  if (uint64_t tag = 0; type == control_type::notify && decode(payload, names, tag))
    return reply_future::of(notify(names, tag, peer));
  if (atomic_request atomic; type == control_type::atomic && decode(payload, atomic))
    return apply(atomic);
  return std::nullopt;
}

reply_future session_table::fence(const std::vector<uint64_t>& ids) {
  promise<service_reply> result;
  std::shared_ptr<void> last_one_answers{nullptr, [result](void*) { result.set(service_reply{}); }};
  for (auto id : ids)
    if (auto fenced = sessions_.contains(id) ? sessions_[id].lock() : nullptr) {
      fenced->close();
      fenced->landed().on_done([last_one_answers](const auto&) {});
    }
  return result.get_future();
}

service_reply session_table::check(const std::vector<buffer_name>& names) {
  for (size_t i = 0; i < names.size(); ++i)
    if (auto record = buffers_->lend(names[i].id, names[i].generation, direction::read); !record)
      return {record.error(), i};
  return {};
}

service_reply session_table::notify(const std::vector<buffer_name>& names, uint64_t tag,
                                    uint64_t writer) {
  std::vector<std::shared_ptr<const buffer_record>> records;
  for (const auto& name : names) {
    auto record = buffers_->lend(name.id, name.generation, direction::write);
    if (!record)
      return {record.error(), records.size()};
    if ((*record)->home != nullptr && !cuda::flush_nic_writes((*record)->home))
      return {errc::io, records.size()};
    records.push_back(*record);
  }
  for (const auto& record : records)
    if (record->options.on_write)
      record->options.on_write({record->options.name, tag, writer});
  return {};
}

/// Always by the owner. A NIC's atomics are not atomic against a processor's or another NIC's.
reply_future session_table::apply(const atomic_request& request) {
  auto now = [](service_reply reply) { return reply_future::of(reply); };
  auto record = buffers_->lend(request.buffer.id, request.buffer.generation, direction::write);
  if (!record)
    return now({record.error()});
  constexpr int64_t size = sizeof(uint64_t);
  if (request.offset < 0 || request.offset > (*record)->size() - size)
    return now({errc::access});
  auto* address = (*record)->base() + request.offset;
  if (reinterpret_cast<uintptr_t>(address) % size != 0)
    return now({errc::invalid_argument});
  // The owner may have read the word between its drop and this change.
  auto answer = [record](uint64_t old) {
    return expected<service_reply>{
        service_reply{(*record)->dropped ? errc::unknown_outcome : errc{}, old}};
  };
  if (auto* home = (*record)->home)
    return cuda::run_atomic(home, address,
                            request.swap ? std::optional{request.compare} : std::nullopt,
                            request.operand)
        .then(answer);
  std::atomic_ref word{*reinterpret_cast<uint64_t*>(address)};
  auto old = request.compare;
  if (request.swap)
    word.compare_exchange_strong(old, request.operand);
  else
    old = word.fetch_add(request.operand);
  return reply_future::of(answer(old));
}

void session_table::revoke(uint64_t generation) {
  for (const auto& [id, weak] : sessions_)
    if (auto one = weak.lock())
      one->revoke(generation);
}

void session_table::close() {
  for (const auto& [id, weak] : std::exchange(sessions_, {}))
    if (auto one = weak.lock())
      one->close();
}

} // namespace shardwire
