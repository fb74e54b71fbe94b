// The owner's side of TCP: its loop plays the part of a NIC, and checks every bound.

#include "shardwire/tensor/kernels/copy.hpp"
#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/tcp/frame.hpp"
#include "shardwire/transport/tcp/poll_window.hpp"
#include "shardwire/transport/tcp/tcp_channel.hpp"

namespace shardwire {
namespace {

using clock = std::chrono::steady_clock;

/// The owner's side of one peer's channel. It lives on the loop.
class tcp_session final : public session, public std::enable_shared_from_this<tcp_session> {
public:
  tcp_session(const backend_context& context, connection accepted)
      : loop_(context.loop),
        buffers_(context.buffers),
        socket_(context.loop, std::move(accepted.socket), std::move(accepted.tls)) {}

  /// Back to the loop between requests, so that one peer cannot hold up the others.
  void await_request() {
    records_.clear();
    status_ = {};
    expect(stage::header, frame_header::size);
    await_bytes();
  }

  void revoke(uint64_t) override { notice_drops(); }

  void close() override {
    socket_.close();
    stream_.detach();
    records_.clear();
  }

private:
  enum class stage : uint8_t { header, parts, incoming_bytes, outgoing_bytes, last_status };

  /// Waking from sleep would take longer than a small read. Others get their turns meanwhile.
  void await_bytes() {
    auto again = [self = shared_from_this()] { self->run(); };
    if (!polling_.is_open(clock::now()))
      return socket_.when_readable(again);
    if (!give_way())
      polling_.note_busy_core();
    loop_.post(again);
  }

  void expect(stage next, size_t bytes) {
    stage_ = next;
    stream_.reset(std::string(bytes, '\0'));
  }

  /// Lets go of all memory as soon as one buffer is dropped, however slow the peer is.
  void notice_drops() {
    for (uint32_t i = 0; i < records_.size(); ++i)
      if (records_[i]->dropped)
        return refuse({errc::stale_handle, i});
  }

  void refuse(frame_status status) {
    status_ = status;
    stream_.detach();
    records_.clear();
  }

  void run() {
    while (socket_) {
      notice_drops();
      bool sending = stage_ == stage::outgoing_bytes || stage_ == stage::last_status;
      auto result = sending ? stream_.send(socket_.bytes()) : stream_.receive(socket_.bytes());
      if (result == io_result::lost)
        return close();
      if (result == io_result::blocked)
        return sending ? socket_.when_writable([self = shared_from_this()] { self->run(); })
                       : await_bytes();
      switch (stage_) {
        case stage::header: read_header(); break;
        case stage::parts: read_parts(); break;
        case stage::incoming_bytes:
        case stage::outgoing_bytes: send_last_status(); break;
        case stage::last_status: return await_request();
      }
    }
  }

  void read_header() {
    if (!decode(stream_.head(), header_) || header_.kind > frame_kind::small_read ||
        header_.part_list_size > max_part_list_size || header_.bytes > max_frame_bytes)
      return close();
    if (header_.kind == frame_kind::small_read)
      polling_.note_request(clock::now());
    expect(stage::parts, header_.part_list_size);
  }

  void read_parts() {
    std::vector<frame_part> parts;
    if (!decode(stream_.head(), parts))
      return close();
    int64_t bytes = 0;
    for (uint32_t i = 0; i < parts.size() && status_.ok(); ++i) {
      auto record = buffers_.lend(parts[i].buffer, parts[i].generation, header_.way());
      if (record && parts[i].fits((*record)->size()) &&
          parts[i].range.size() <= header_.bytes - bytes) {
        records_.push_back(*record);
        bytes += parts[i].range.size();
      } else {
        refuse({record ? errc::access : record.error(), i});
      }
    }
    if (status_.ok() && bytes != header_.bytes)
      return close();
    bool reading = header_.way() == direction::read;
    if (reading && !status_.ok())
      return send_last_status();
    if (reading && bytes <= max_small_read_bytes)
      return answer_in_one_piece(parts);
    stage_ = reading ? stage::outgoing_bytes : stage::incoming_bytes;
    stream_.reset(reading ? encode(status_) : "");
    if (!status_.ok())
      stream_.add_filler(header_.bytes);
    for (size_t i = 0; i < records_.size(); ++i)
      stream_.add(records_[i]->base() + parts[i].offset, parts[i].pattern, parts[i].range);
    if (header_.kind == frame_kind::read_by_reference)
      stream_.send_by_reference();
  }

  void answer_in_one_piece(const std::vector<frame_part>& parts) {
    auto answer = encode(status_);
    for (size_t i = 0; i < parts.size(); ++i) {
      auto position = answer.size();
      answer.resize(position + parts[i].range.size());
      pack_runs(records_[i]->base() + parts[i].offset, parts[i].pattern, parts[i].range,
                reinterpret_cast<std::byte*>(&answer[position]));
    }
    send_last_status(answer);
  }

  void send_last_status(const std::string& before = {}) {
    finish_loads();
    notice_drops();
    records_.clear();
    stage_ = stage::last_status;
    stream_.reset(before + encode(status_));
  }

  event_loop& loop_;
  buffer_table& buffers_;
  watched_stream socket_;
  stage stage_ = stage::header;
  frame_stream stream_;
  frame_header header_;
  frame_status status_;
  poll_window polling_;
  std::vector<std::shared_ptr<const buffer_record>> records_;
};

/// Opens channels over TCP, and accepts those of peers. It lives on the loop.
class tcp_backend final : public backend {
public:
  explicit tcp_backend(const backend_context& context)
      : context_(context), spare_streams_(std::make_shared<int>(context.workers.size() - 1)) {}

  std::string_view name() const override { return tcp_name; }
  bool needs_local_registration() const override { return false; }
  traffic carries() const override { return traffic::bulk; }

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range) override {
    return plain_registration(range);
  }

  void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) override {
    context_.door.dial(peer, std::string{tcp_name},
                       [context = context_, peer, spares = spare_streams_,
                        done = std::move(done)](expected<connection> dialled) {
                         if (!dialled)
                           return done(unexpected{dialled.error()});
                         done(open_tcp_channel(context, peer, std::move(*dialled), spares));
                       });
  }

  std::shared_ptr<session> serve(connection accepted) override {
    auto result = std::make_shared<tcp_session>(context_, std::move(accepted));
    result->await_request();
    return result;
  }

private:
  backend_context context_;
  std::shared_ptr<int> spare_streams_;
};

} // namespace

expected<std::shared_ptr<backend>> make_tcp_backend(const backend_context& context) {
  return std::make_shared<tcp_backend>(context);
}

} // namespace shardwire
