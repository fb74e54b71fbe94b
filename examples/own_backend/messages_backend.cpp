// A minimal transport back end, built outside Shardwire's own source tree, that passes the
// conformance suite. It moves each chunk as one request and one reply over a socket. On both sides,
// the thread of the event loop copies the bytes.

#include <cstring>
#include <map>

#include "shardwire/transport/backend_registry.hpp"
#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/net/control_connection.hpp"
#include "shardwire/transport/tcp/frame.hpp"

namespace {

using namespace shardwire;

constexpr std::string_view own_name = "messages";
constexpr int64_t chunk_bytes = 256 << 10;

/// Copies between `packed` and the strided memory that the source side of `pattern` describes.
void exchange(std::byte* first, const copy_pattern& pattern, byte_range range, std::string& packed,
              bool into_memory) {
  packed.resize(range.size());
  auto* bytes = packed.data();
  for (run_cursor cursor{pattern, range}; !cursor.done();) {
    auto run = cursor.peek();
    if (into_memory)
      std::memcpy(first + run.source, bytes, run.length);
    else
      std::memcpy(bytes, first + run.source, run.length);
    bytes += run.length;
    cursor.advance(run.length);
  }
}

/// The side that owns the buffers, and answers one peer's requests. It holds a buffer only while it
/// copies, so it has nothing to revoke when a buffer is dropped.
class messages_session final : public session {
public:
  messages_session(const backend_context& context, unique_fd socket)
      : line(std::make_shared<control_connection>(context.loop, std::move(socket))),
        buffers_(context.buffers) {}

  bool answer(const control_message& request) {
    uint64_t ticket = 0;
    direction way{};
    frame_part part;
    std::string bytes;
    if (!decode(request.payload, ticket, way, part, bytes))
      return false;
    auto verdict = apply(way, part, bytes);
    line->send(control_type::reply, encode(ticket, verdict, way == direction::read ? bytes : ""));
    return true;
  }

  void revoke(uint64_t) override {}
  void close() override { std::shared_ptr(line)->close(); }

  const std::shared_ptr<control_connection> line;

private:
  errc apply(direction way, const frame_part& part, std::string& bytes) {
    auto record = buffers_.lend(part.buffer, part.generation, way);
    if (!record)
      return record.error();
    if (!part.fits((*record)->size()) || part.range.size() > chunk_bytes)
      return errc::access;
    exchange((*record)->base() + part.offset, part.pattern, part.range, bytes,
             way == direction::write);
    finish_loads();
    return (*record)->dropped ? errc::stale_handle : errc{};
  }

  buffer_table& buffers_;
};

/// The side that starts reads and writes. Only the event loop touches local memory, so nothing
/// accesses that memory once a transfer has been removed from `waiting_`.
class messages_channel final : public channel {
public:
  messages_channel(const backend_context& context, connection dialled)
      : line(std::make_shared<control_connection>(context.loop, std::move(dialled.socket))),
        id_(dialled.id) {}

  locality where() const override {
    return {reach::network, std::string{own_name}, "it answers", chunk_bytes, 1};
  }

  expected<void> reaches(const buffer_route&) const override { return {}; }

  void start(std::shared_ptr<transfer> work) override { ask({std::move(work)}); }

  void abort(transfer& work) override {
    auto found = std::find_if(waiting_.begin(), waiting_.end(),
                              [&](const auto& entry) { return entry.second.work.get() == &work; });
    if (found == waiting_.end())
      return;
    auto ended = waiting_.extract(found).mapped().work;
    // The write's last chunk may still arrive at the owner. Closing the channel makes the engine
    // shut that connection at the owner, so that the chunk cannot overwrite a later write.
    if (ended->way == direction::write)
      end_all(connection_lost(), next_step::retry_innocent);
    ended->end(aborted());
  }

  void close(const error& reason) override { end_all(reason, next_step::give_up); }

  void end_all(const error& reason, next_step next) {
    auto ended = std::exchange(waiting_, {});
    auto tell_engine = std::exchange(on_closed, {});
    auto unfenced = has_written_ ? id_ : 0;
    std::shared_ptr(line)->close(); // This may destroy `this`.
    if (tell_engine)
      tell_engine(unfenced);
    for (auto& [ticket, one] : ended)
      one.work->end(unexpected{reason}, next);
  }

  bool hear(const control_message& reply) {
    uint64_t ticket = 0;
    errc verdict{};
    std::string bytes;
    if (!decode(reply.payload, ticket, verdict, bytes))
      return false;
    if (auto asked = waiting_.extract(ticket))
      advance(std::move(asked.mapped()), verdict, bytes);
    return true;
  }

  const std::shared_ptr<control_connection> line;

private:
  struct progress {
    std::shared_ptr<transfer> work;
    size_t piece = 0;
    int64_t done = 0;

    const transfer_piece& current() const { return *work->pieces[piece]; }
    byte_range chunk() const {
      return {done, std::min(done + chunk_bytes, current().pattern.bytes())};
    }
    void exchange_local(std::string& bytes) const {
      exchange(current().local.data(), current().pattern.reversed(), chunk(), bytes,
               work->way == direction::read);
    }
  };

  void ask(progress next) {
    std::string bytes;
    if (next.work->way == direction::write) {
      next.exchange_local(bytes);
      has_written_ = true;
    }
    auto part = frame_part::of(next.current(), next.chunk());
    line->send(control_type::call, encode(++last_ticket_, next.work->way, part, bytes));
    waiting_.emplace(last_ticket_, std::move(next));
  }

  void advance(progress at, errc verdict, std::string& bytes) {
    if (verdict != errc{})
      return at.work->end(refused(verdict, at.current().buffer()));
    if (at.work->way == direction::read)
      at.exchange_local(bytes);
    at.work->count(at.chunk().size(), 1);
    at.done = at.chunk().end;
    if (at.done == at.current().pattern.bytes())
      at = {at.work, at.piece + 1};
    if (at.piece == at.work->pieces.size())
      return at.work->end({});
    ask(std::move(at));
  }

  uint64_t id_;
  uint64_t last_ticket_ = 0;
  bool has_written_ = false;
  std::map<uint64_t, progress> waiting_;
};

/// Creates a channel to each peer that this process dials, and a session for each that dials it.
class messages_backend final : public backend {
public:
  explicit messages_backend(const backend_context& context) : context_(context) {}

  std::string_view name() const override { return own_name; }
  bool needs_local_registration() const override { return false; }

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range) override {
    return plain_registration(range);
  }

  void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) override {
    auto connected = [context = context_, done](expected<connection> dialled) {
      if (!dialled)
        return done(unexpected{dialled.error()});
      auto made = std::make_shared<messages_channel>(context, std::move(*dialled));
      made->line->start([made](control_message& reply) { return made->hear(reply); },
                        [made](const error& reason) { made->end_all(reason, next_step::retry); });
      done(made);
    };
    context_.door.dial(peer, std::string{own_name}, connected);
  }

  std::shared_ptr<session> serve(connection accepted) override {
    auto made = std::make_shared<messages_session>(context_, std::move(accepted.socket));
    made->line->start([made](control_message& request) { return made->answer(request); },
                      [](const error&) {});
    return made;
  }

private:
  backend_context context_;
};

// Registers the back end under its name when the program starts.
[[maybe_unused]] const auto registered = register_backend(
    std::string{own_name},
    [](const backend_context& context) { return std::make_shared<messages_backend>(context); });

} // namespace
