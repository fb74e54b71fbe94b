#include "shardwire/services/host/actor_host.hpp"

#include <caf/default_attachable.hpp>

#include "shardwire/actors/await.hpp"
#include "shardwire/actors/inline_actor.hpp"
#include "shardwire/actors/remote/links.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire {

class resident_actor;

namespace {

/// A message between two residents is (line, signal, bytes). The numbers are on the wire.
enum line_signal : uint32_t { opening, speaking, closing };

class doorbell final : public resident_ref {
public:
  void post(std::function<void(resident&)> work) override;
  future<void> stop(const error& reason) override;

  void ring(std::function<void(resident_actor&)> work);

  void pass_on(caf::mailbox_element_ptr message) {
    std::lock_guard lock{mutex};
    if (actor)
      actor->enqueue(std::move(message), nullptr);
  }

  std::recursive_mutex mutex; // Dropping a message may fail a promise, whose callback rings.
  caf::actor actor;           ///< Empty once it has ended.
  promise<void> ended;
};

/// Runs a function when an actor ends, unless it is destroyed first.
class death_watch {
public:
  death_watch(caf::actor_system& system, caf::actor watched, std::function<void()> died)
      : watched_(std::move(watched)),
        observer_(make_inline_actor(system, [died = std::move(died)](auto) { died(); })) {
    watched_->attach(
        caf::default_attachable::make_monitor(watched_.address(), observer_->address()));
  }

  death_watch(const death_watch&) = delete;

  ~death_watch() {
    watched_->detach(caf::default_attachable::observe_token{observer_->address(),
                                                            caf::default_attachable::monitor});
    end_inline_actor(observer_, {});
  }

private:
  caf::actor watched_;
  caf::strong_actor_ptr observer_;
};

} // namespace

class resident_actor final : public caf::event_based_actor, public mailbox {
public:
  struct parts {
    std::shared_ptr<engine> transfers;
    std::shared_ptr<links> peers;
    std::shared_ptr<resident_ref> bell;
    /// What others hold in its place. CAF's end waits until no handle is left to an actor that has
    /// a thread.
    caf::strong_actor_ptr face;
    actor_host::maker make;
  };

  resident_actor(caf::actor_config& config, parts given)
      : event_based_actor(config),
        transfers_(std::move(given.transfers)),
        peers_(std::move(given.peers)),
        bell_(std::static_pointer_cast<doorbell>(given.bell)),
        face_(std::move(given.face)),
        make_(std::move(given.make)) {}

  const char* name() const override { return "shardwire.weights"; }

  caf::behavior make_behavior() override {
    detail::forbid_waiting_on_this_thread();
    tenant = std::exchange(make_, {})(*this);
    return {[this](const actor_task_ptr& posted) {
              std::exchange(posted->run, {})(*this);
              advance();
            },
            [this](uint64_t line, uint32_t signal, const std::string& bytes) {
              hear(line, signal, bytes);
              advance();
            }};
  }

  void on_exit() override {
    {
      std::lock_guard lock{bell_->mutex};
      bell_->actor = nullptr;
    }
    tenant.reset();
    while (!lines_.empty())
      hang_up(lines_.begin()->first);
    end_inline_actor(std::exchange(face_, nullptr), {});
    transfers_->core().loop->post([alarm = std::move(alarm_)] { *alarm = {}; });
    peers_.reset();
    transfers_.reset();
    bell_->ended.set({});
  }

  engine& transfers() override { return *transfers_; }

  line_id dial(const peer_id& peer, const std::string& name, line_listener& listener) override {
    auto line = random_id();
    lines_[line].listener = &listener;
    peers_->find_actor(peer, name).on_done([bell = bell_, line](const expected<caf::actor>& found) {
      bell->ring([line, found](resident_actor& self) { self.connect(line, found); });
    });
    return line;
  }

  void send(line_id line, std::string bytes) override {
    auto found = lines_.find(line);
    if (found == lines_.end())
      return;
    if (found->second.other)
      transmit(found->second.other, line, speaking, std::move(bytes));
    else
      found->second.unsent.push_back(std::move(bytes));
  }

  void hang_up(line_id line) override {
    if (auto ended = lines_.extract(line); ended && ended.mapped().other)
      transmit(ended.mapped().other, line, closing, {});
  }

  void wake_by(moment when) override {
    if (when >= alarm_time_)
      return;
    alarm_time_ = when;
    auto& loop = *transfers_->core().loop;
    loop.post([&loop, alarm = alarm_, when, wake = waker()] {
      *alarm = timer{loop, when - shardwire::now(), wake};
    });
  }

  std::function<void()> waker() override {
    return [bell = bell_] { bell->ring([](resident_actor&) {}); };
  }

  std::unique_ptr<resident> tenant;
  bool stopping = false;

private:
  struct open_line {
    line_listener* listener = nullptr;
    caf::actor other;
    std::vector<std::string> unsent;
    std::optional<death_watch> watch;
  };

  void advance() {
    if (shardwire::now() >= alarm_time_)
      alarm_time_ = moment::max();
    tenant->advance();
    if (stopping && tenant->is_quiet())
      quit();
  }

  void transmit(const caf::actor& receiver, line_id line, line_signal signal, std::string bytes) {
    receiver->enqueue(
        compat::make_element(face_, caf::make_message_id(),
                             caf::make_message(line, uint32_t{signal}, std::move(bytes))),
        nullptr);
  }

  void attach_line(line_id line, const caf::actor& other) {
    auto& entry = lines_[line];
    entry.other = other;
    entry.watch.emplace(system(), other, [bell = bell_, line] {
      bell->ring([line](resident_actor& self) {
        self.lose(line, {errc::peer_lost, "it has ended, or its process has; check that it runs"});
      });
    });
  }

  void connect(line_id line, const expected<caf::actor>& found) {
    if (!lines_.contains(line))
      return;
    if (!found)
      return lose(line, found.error());
    attach_line(line, *found);
    transmit(*found, line, opening, {});
    for (auto& bytes : std::exchange(lines_[line].unsent, {}))
      send(line, std::move(bytes));
  }

  void hear(line_id line, uint32_t signal, const std::string& bytes) {
    if (signal == opening && current_sender() && !lines_.contains(line)) {
      lines_[line].listener = &tenant->door();
      attach_line(line, caf::actor_cast<caf::actor>(current_sender()));
    } else if (signal == closing) {
      lose(line, {errc::stale_handle, "the publisher was closed; ask for a new handle"});
    } else if (auto found = lines_.find(line); found != lines_.end() && signal == speaking) {
      found->second.listener->receive(line, bytes);
    }
  }

  void lose(line_id line, const error& reason) {
    if (auto ended = lines_.extract(line))
      ended.mapped().listener->lose(line, reason);
  }

  std::shared_ptr<engine> transfers_;
  std::shared_ptr<links> peers_;
  std::shared_ptr<doorbell> bell_;
  caf::strong_actor_ptr face_;
  actor_host::maker make_;
  std::unordered_map<line_id, open_line> lines_;
  std::shared_ptr<timer> alarm_ = std::make_shared<timer>(); ///< Belongs to the engine's loop.
  moment alarm_time_ = moment::max();
};

void doorbell::ring(std::function<void(resident_actor&)> work) {
  auto posted = std::make_shared<actor_task>(
      actor_task{[work = std::move(work)](caf::event_based_actor& self) {
        work(static_cast<resident_actor&>(self));
      }});
  std::lock_guard lock{mutex};
  tell(actor, posted);
}

void doorbell::post(std::function<void(resident&)> work) {
  ring([work = std::move(work)](resident_actor& self) { work(*self.tenant); });
}

future<void> doorbell::stop(const error& reason) {
  ring([reason](resident_actor& self) {
    if (!std::exchange(self.stopping, true))
      self.tenant->stop(reason);
  });
  // A future of its own, so that cancelling it leaves other callers waiting.
  promise<void> result;
  ended.get_future().on_done([result](const expected<void>&) { result.set({}); });
  return result.get_future();
}

std::shared_ptr<resident_ref> actor_host::spawn(const std::vector<std::string>& names, maker make) {
  auto bell = std::make_shared<doorbell>();
  auto face = make_inline_actor(
      system_, [bell](caf::mailbox_element_ptr message) { bell->pass_on(std::move(message)); });
  {
    std::lock_guard lock{bell->mutex};
    bell->actor = system_.spawn<resident_actor, caf::detached + caf::hidden>(
        resident_actor::parts{transfers_, peers_, bell, face, std::move(make)});
    for (const auto& name : names)
      peers_->name_actor(name, caf::actor_cast<caf::actor>(face));
  }
  std::lock_guard lock{mutex_};
  std::erase_if(residents_, [](const auto& one) { return one.expired(); });
  residents_.push_back(bell);
  return bell;
}

future<sync_figures> actor_host::figures() {
  struct tally {
    ~tally() { result.set(std::move(sums)); } // When every actor has run its task, or dropped it.

    std::mutex mutex;
    sync_figures sums;
    promise<sync_figures> result;
  };
  auto shared = std::make_shared<tally>();
  std::unique_lock lock{mutex_};
  auto all = residents_;
  lock.unlock();
  for (const auto& weak : all)
    if (auto one = weak.lock())
      one->post([shared](resident& self) {
        std::lock_guard adding{shared->mutex};
        self.add_figures(shared->sums);
      });
  return shared->result.get_future();
}

void actor_host::close(const error& reason) {
  std::vector<future<void>> endings;
  std::lock_guard lock{mutex_};
  for (const auto& weak : std::exchange(residents_, {}))
    if (auto one = weak.lock())
      endings.push_back(one->stop(reason));
  // Bounded, since a hook may be waiting for this very thread. Its actor keeps the engine alive.
  auto deadline = now() + std::chrono::seconds{5};
  for (const auto& one : endings)
    one.wait_for(deadline - now());
}

} // namespace shardwire
