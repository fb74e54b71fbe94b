#include "shardwire/transport/engine/atomics.hpp"

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

expected<void> check_word(const handle& word) {
  const auto& layout = word.geometry();
  if (!word)
    return fail(errc::invalid_argument, "the handle is empty; take one from a buffer");
  if (layout.elements() != 1 || (layout.type != dtype::i64 && layout.type != dtype::u64))
    return fail(errc::invalid_argument,
                "an atomic needs one I64 or U64, not {} {}; slice the handle",
                to_string(layout.type), to_string(layout.shape));
  if (word.descriptor().rights != access_rights::read_write)
    return fail(errc::access, "the buffer is read-only; have its owner expose it as writable");
  return {};
}

/// Lives on the loop.
struct pending_atomic {
  /// Once the request has left, only an answer says what became of it.
  void give_up(const error& reason) const {
    report(sent ? make_failure(errc::unknown_outcome,
                               "the atomic may or may not have been applied ({}); to find out, "
                               "fetch_add 0 to the word, since a read could overtake the atomic",
                               reason.cause)
                : reason);
  }

  void report(error failure) const {
    failure.peer = to_string(word.owner());
    failure.tensor = word.descriptor().name;
    result.set(unexpected{failure});
  }

  void take(const expected<service_reply>& reply) const {
    if (!reply)
      give_up(reply.error());
    else if (reply->refusal == errc::invalid_argument)
      report(
          {reply->refusal, "the word is not aligned to 8 bytes; have its owner align the tensor"});
    else if (reply->refusal != errc{})
      report(refused(reply->refusal, word.descriptor()).value());
    else
      result.set(reply->value);
  }

  handle word;
  promise<uint64_t> result;
  bool sent = false;
};

void send(engine_core& core, const std::shared_ptr<pending_atomic>& pending,
          const atomic_request& request) {
  const auto& owner = pending->word.owner();
  // A write that was given up could otherwise still land on the word.
  if (core.routes->needs_fence(owner))
    return core.routes->fence(owner, [&core, pending, request](const expected<void>& fenced) {
      fenced ? send(core, pending, request) : pending->report(fenced.error());
    });
  core.routes->call(owner,
                    {service_request::atomic, encode(request),
                     [pending](const expected<service_reply>& reply) { pending->take(reply); },
                     [pending] { return pending->sent = !pending->result.get_future().done(); }});
}

} // namespace

future<uint64_t> start_atomic(engine_core& core, const handle& word, atomic_request request,
                              std::optional<duration> timeout) {
  auto pending = std::make_shared<pending_atomic>(pending_atomic{word});
  auto result = pending->result.get_future();
  if (auto fine = check_word(word); !fine) {
    pending->report(fine.error());
    return result;
  }
  request.buffer = {word.descriptor().id, word.descriptor().generation};
  request.offset = word.geometry().offset * size_of(word.geometry().type);
  pending->result.on_cancel([loop = core.loop, weak = std::weak_ptr{pending}](const error& reason) {
    loop->post([weak, reason] {
      if (auto live = weak.lock())
        live->give_up(reason);
    });
  });
  core.loop->post([&core, pending, request] { send(core, pending, request); });
  return core.with_deadline(result, timeout);
}

} // namespace shardwire
