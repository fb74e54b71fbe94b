// The owner's side of shared memory: it hands out descriptors, and holds memory for writers.

#include <fcntl.h>

#include <unordered_map>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/linux.hpp"
#include "shardwire/transport/buffers/write_grants.hpp"
#include "shardwire/transport/shm/gpu_imports.hpp"
#include "shardwire/transport/shm/liveness_page.hpp"
#include "shardwire/transport/shm/peer_process.hpp"
#include "shardwire/transport/shm/shm_channel.hpp"

namespace shardwire {
namespace {

/// The segments that peers may map, and who has. Registrations end on any thread.
class export_table {
public:
  void add(const std::shared_ptr<shareable_segment>& segment) {
    std::lock_guard lock{mutex_};
    auto& entry = entries_[segment->id()];
    entry.segment = segment;
    ++entry.registrations;
  }

  /// Returns the connections to tell that the segment has gone.
  std::vector<std::weak_ptr<control_connection>> remove(uint64_t id) {
    std::lock_guard lock{mutex_};
    if (--entries_.at(id).registrations > 0)
      return {};
    return std::move(entries_.extract(id).mapped().importers);
  }

  std::shared_ptr<shareable_segment> share(uint64_t id,
                                           std::weak_ptr<control_connection> importer) {
    std::lock_guard lock{mutex_};
    auto found = entries_.find(id);
    if (found == entries_.end())
      return nullptr;
    std::erase_if(found->second.importers, [](const auto& one) { return one.expired(); });
    found->second.importers.push_back(std::move(importer));
    return found->second.segment.lock();
  }

private:
  struct exported {
    std::weak_ptr<shareable_segment> segment;
    int registrations = 0;
    std::vector<std::weak_ptr<control_connection>> importers;
  };

  std::mutex mutex_;
  std::unordered_map<uint64_t, exported> entries_;
};

struct segment_registration final : registration {
  ~segment_registration() override {
    auto importers = exports->remove(keys.front());
    if (importers.empty())
      return;
    // Their mappings would keep the pages allocated.
    loop->post([id = keys.front(), importers] {
      for (const auto& importer : importers)
        if (auto control = importer.lock())
          control->send(control_type::segment_gone, encode(id));
    });
  }

  std::shared_ptr<export_table> exports;
  std::shared_ptr<event_loop> loop;
};

unique_fd duplicate(const std::shared_ptr<shareable_segment>& segment) {
  return unique_fd{segment ? ::fcntl(segment->fd(), F_DUPFD_CLOEXEC, 0) : -1};
}

/// The owner's side of one peer's channel. It lives on the loop.
class shm_session final : public session, public std::enable_shared_from_this<shm_session> {
public:
  shm_session(const backend_context& context, std::shared_ptr<export_table> exports,
              unique_fd socket)
      : context_(context),
        exports_(std::move(exports)),
        peer_(pid_behind(socket.get())),
        control_(std::make_shared<control_connection>(context.loop, std::move(socket))),
        grants_(context.buffers, control_) {}

  /// The peer proves its access to both kinds of memory with words that hold the incarnation.
  void start(const uint64_t* ordinary_word, const extent& shareable_word,
             const liveness_page& life) {
    auto self = shared_from_this();
    control_->start([self](control_message& message) { return self->receive(message); },
                    [self](const error& reason) {
                      if (has_said_goodbye(self->goodbye_))
                        self->grants_.release_all();
                      // A Unix socket hangs up only when the writer has died or has finished.
                      if (reason.code == errc::peer_lost && self->grants_.release_host_memory())
                        self->release_after_exit();
                      else
                        self->close();
                    });
    if (life.page())
      control_->send(control_type::liveness_page, {}, duplicate(life.page()));
    control_->send(control_type::hello,
                   encode(uint64_t{reinterpret_cast<uintptr_t>(ordinary_word)}, shareable_word),
                   duplicate(exports_->share(shareable_word.keys.front(), control_)));
  }

  void revoke(uint64_t generation) override { grants_.revoke(generation); }

  void close() override {
    auto self = shared_from_this();
    grants_.keep_forever();
    control_->close();
    exit_.close();
    goodbye_.reset();
    grace_ = {};
  }

private:
  /// For a peer that hung up with no goodbye, and so is dying. Its queued copies stop only when the
  /// driver has closed its descriptors, which comes in no order with the socket and may be
  /// deferred.
  void release_after_exit() {
    constexpr std::chrono::milliseconds grace{250};
    auto release_after = [self = shared_from_this()](duration delay) {
      self->grace_ = timer{self->context_.loop, delay, [self] {
                             self->grants_.release_all();
                             self->close();
                           }};
    };
    if (exit_)
      exit_.when_readable([release_after, grace] { release_after(grace); });
    else // Nothing will tell of the exit, as from another pid namespace.
      release_after(std::max<duration>(context_.options.frozen_after, grace));
  }

  bool receive_about_grants(const control_message& message) {
    bool had_lent = grants_.has_lent_gpu_memory();
    bool is_readable = grants_.receive(message);
    // Now, while the pid still names the peer.
    if (!had_lent && grants_.has_lent_gpu_memory())
      if (auto signal = exit_signal_of(peer_))
        exit_ = watched_fd{context_.loop, std::move(signal)};
    return is_readable;
  }

  bool receive(control_message& message) {
    if (message.type == control_type::goodbye_socket) {
      goodbye_ = std::move(message.file);
      return true;
    }
    if (message.type == control_type::export_request)
      return answer_export_request(context_, control_, message);
    if (message.type != control_type::segment_request)
      return receive_about_grants(message);
    uint64_t id = 0;
    if (!decode(message.payload, id))
      return false;
    auto segment = exports_->share(id, control_);
    control_->send(control_type::segment_reply, encode(id, segment != nullptr), duplicate(segment));
    return true;
  }

  backend_context context_;
  std::shared_ptr<export_table> exports_;
  pid_t peer_;
  std::shared_ptr<control_connection> control_;
  grant_issuer grants_;
  unique_fd goodbye_;
  watched_fd exit_;
  timer grace_;
};

/// Opens channels over shared memory, and accepts those of peers. It lives on the loop.
class shm_backend final : public backend {
public:
  explicit shm_backend(const backend_context& context)
      : context_(context), loop_(context.loop.shared_from_this()) {}

  std::string_view name() const override { return shm_name; }
  std::string_view gpu_route() const override { return "ipc"; }
  bool needs_local_registration() const override { return false; }

  expected<std::unique_ptr<registration>> register_memory(const memory_range& range) override {
    if (range.device.kind != device_kind::cpu && !context_.options.gpu_ipc)
      return fail(errc::unavailable, "gpu_ipc is off");
    auto segment = range.shareable.lock();
    if (!segment)
      return plain_registration(range);
    auto result = std::make_unique<segment_registration>();
    result->remote_base = range.begin - segment->base();
    result->keys = {segment->id()};
    result->exports = exports_;
    result->loop = loop_;
    exports_->add(segment);
    return result;
  }

  void connect(const peer_id& peer, callback<std::shared_ptr<channel>> done) override {
    context_.door.dial_unix(
        peer, std::string{shm_name},
        [context = context_, peer, done = std::move(done)](expected<connection> dialled) {
          if (dialled)
            return open_shm_channel(context, std::move(*dialled), done);
          if (dialled.error().code != errc::unavailable)
            return done(unexpected{dialled.error()});
          // No socket: it may be far away, dead or restarted, and only TCP can tell which.
          context.door.dial(peer, std::string{shm_name},
                            [done, far_away = dialled.error()](expected<connection> other) {
                              done(unexpected{other ? far_away : other.error()});
                            });
        });
  }

  std::shared_ptr<session> serve(connection accepted) override {
    auto probe = context_.buffers.probe_word(shm_name);
    if (!probe || !is_same_user(accepted.socket.get()))
      return nullptr;
    auto result = std::make_shared<shm_session>(context_, exports_, std::move(accepted.socket));
    result->start(&context_.door.self().incarnation, *probe, *life_);
    return result;
  }

  void close() override { life_.reset(); }

private:
  backend_context context_;
  std::shared_ptr<event_loop> loop_;
  std::shared_ptr<export_table> exports_ = std::make_shared<export_table>();
  std::optional<liveness_page> life_{std::in_place};
};

} // namespace

expected<std::shared_ptr<backend>> make_shm_backend(const backend_context& context) {
  SHARDWIRE_CHECK(context.door.open_unix());
  return std::make_shared<shm_backend>(context);
}

} // namespace shardwire
