#include "shardwire/transport/engine/session_table.hpp"

#include "shardwire/base/async/coroutine.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/cuda/work.hpp"

namespace shardwire {
namespace {

using reply_future = future<service_reply>;

} // namespace

void session_table::open(const backend_context& context, link_table& links,
                         const backend_list& backends) {
  buffers_ = &context.buffers;
  for (const auto& one : backends)
    context.door.serve(std::string{one->name()}, [this, one](connection accepted) {
      auto id = accepted.id;
      add(id, one->serve(std::move(accepted)));
    });
  auto receive = [this](const link_ptr& from, uint64_t number, std::string& request) {
    auto reply = answer(request, from->incarnation());
    if (reply)
      reply->on_done([from, number](const expected<service_reply>& outcome) {
        from->reply(topic::engine, number,
                    encode(outcome.value_or(service_reply{errc::unknown_outcome})));
      });
    return reply.has_value();
  };
  links.serve(topic::engine, {receive});
}

void session_table::add(uint64_t id, const std::shared_ptr<session>& opened) {
  std::erase_if(sessions_, [](const auto& entry) { return entry.second.expired(); });
  sessions_[id] = opened;
}

std::optional<reply_future> session_table::answer(std::string& payload, uint64_t peer) {
  service_request type{};
  if (!take_suffix(payload, type))
    return std::nullopt;
  std::vector<buffer_name> names;
  if (std::vector<uint64_t> ids; type == service_request::fence && decode(payload, ids))
    return fence(ids);
  if (type == service_request::check && decode(payload, names))
    return reply_future::of(check(names));
  if (uint64_t tag = 0; type == service_request::notify && decode(payload, names, tag))
    return notify(std::move(names), tag, peer);
  if (atomic_request atomic; type == service_request::atomic && decode(payload, atomic))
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

reply_future session_table::notify(std::vector<buffer_name> names, uint64_t tag, uint64_t writer) {
  std::vector<std::shared_ptr<const buffer_record>> records;
  std::vector<cuda::context> homes;
  uint64_t first_on_gpu = 0;
  for (const auto& name : names) {
    auto record = buffers_->lend(name.id, name.generation, direction::write);
    if (!record)
      co_return service_reply{record.error(), records.size()};
    first_on_gpu = homes.empty() ? records.size() : first_on_gpu;
    if (auto* home = (*record)->home; home != nullptr && std::ranges::count(homes, home) == 0)
      homes.push_back(home);
    records.push_back(*record);
  }
  bool has_waited = !homes.empty();
  SHARDWIRE_AWAIT(flushed, cuda::flush_nic_writes(std::move(homes)));
  if (!flushed)
    co_return service_reply{errc::io, first_on_gpu};
  for (size_t i = 0; has_waited && i < records.size(); ++i)
    if (records[i]->dropped)
      co_return service_reply{errc::stale_handle, i};
  for (const auto& record : records)
    if (record->options.on_write)
      record->options.on_write({record->options.name, tag, writer});
  co_return service_reply{};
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
