#include "shardwire/services/host/service.hpp"

#include "shardwire/actors/remote/remote_actor_proxy.hpp"

namespace shardwire {

actor_monitor::actor_monitor(caf::actor watched, std::function<void()> ended)
    : watched_(std::move(watched)),
      observer_(make_inline_actor(watched_->home_system(),
                                  [ended = std::move(ended)](auto) { ended(); })) {
  add_monitor(watched_, observer_);
}

actor_monitor::~actor_monitor() {
  remove_monitor(watched_, observer_);
  end_inline_actor(observer_, {});
}

caf::behavior service_actor::make_behavior() {
  detail::forbid_waiting_on_this_thread();
  service_ref::current_ = parts_.ref.get();
  parts_.ref->owner_ = this;
  tasks.on_empty([ref = parts_.ref] {
    if (ref->is_stopping_)
      ref->post([&own = *ref] { own.owner_->quit_if_quiet(); });
  });
  logic_ = std::exchange(parts_.make, {})(*this);
  caf::message_handler handlers{
      [](const actor_task_ptr& posted) { std::exchange(posted->run, {})(); }};
  if (auto more = logic_->handlers())
    handlers = handlers.or_else(more);
  return compat::with_exit_handler(this, handlers, [this](caf::exit_msg& exit) {
    if (exit.reason)
      stop({errc::cancelled, "its actor was told to exit"});
  });
}

compat::enqueue_result service_actor::enqueue(caf::mailbox_element_ptr element,
                                              compat::execution_context* context) {
  auto& content = element->content();
  if (content.match_elements<caf::error>() && !element->mid.is_response())
    return compat::enqueue_result();
  if (content.match_elements<caf::exit_msg>() &&
      content.get_as<caf::exit_msg>(0).reason == caf::exit_reason::kill)
    element = compat::make_element(
        nullptr, {}, caf::make_message(caf::exit_msg{{}, caf::exit_reason::user_shutdown}));
  return event_based_actor::enqueue(std::move(element), context);
}

void service_actor::stop(const error& reason) {
  if (stopped_)
    return;
  stopped_ = reason;
  parts_.ref->is_stopping_ = true;
  stopping_ = logic_->stop(reason);
  tasks.cancel(reason);
  stopping_->on_done(
      [this, ref = parts_.ref](const auto&) { ref->post([this] { quit_if_quiet(); }); });
}

void service_actor::quit_if_quiet() {
  if (stopping_->done() && tasks.is_empty())
    quit();
}

void service_actor::on_exit() {
  auto ref = parts_.ref;
  {
    std::lock_guard lock{ref->mutex_};
    ref->actor_ = nullptr;
  }
  logic_.reset();
  clients_.clear();
  auto dropped = std::exchange(ref->timers_, {});
  ref->loop_->post([alarm = std::move(ref->alarm_)] { *alarm = {}; });
  // This may be the engine's last owner, and its end has to wait.
  detail::forbid_waiting_on_this_thread(false);
  parts_ = {};
  service_ref::current_ = nullptr;
  ref->ended_.set({});
}

client_id service_actor::note_client() {
  const auto& sender = current_sender();
  if (!sender)
    return 0;
  auto id = sender->id();
  if (auto [entry, is_new] = clients_.try_emplace(id); is_new) {
    entry->second.handle = caf::actor_cast<caf::actor>(sender);
    // Through the mailbox, where the client's last messages are by then.
    entry->second.monitor.emplace(entry->second.handle, [this, ref = parts_.ref, id] {
      ref->post([this, id] {
        clients_.erase(id);
        logic_->lose(id);
      });
    });
  }
  return id;
}

peer_id service_actor::address_of(client_id client) {
  auto found = clients_.find(client);
  auto* proxy =
      found != clients_.end()
          ? remote_actor_proxy::of(caf::actor_cast<caf::strong_actor_ptr>(found->second.handle))
          : nullptr;
  return proxy != nullptr ? proxy->link->address() : transfers().self();
}

void service_actor::send_to(client_id client, caf::message message) {
  if (auto found = clients_.find(client); found != clients_.end())
    found->second.handle->enqueue(
        compat::make_element(ctrl(), caf::make_message_id(), std::move(message)), nullptr);
}

void service_ref::post(task work) {
  auto posted = std::make_shared<actor_task>(actor_task{std::move(work)});
  std::lock_guard lock{mutex_};
  tell(actor_, posted);
}

caf::actor service_ref::actor() {
  std::lock_guard lock{mutex_};
  return actor_;
}

future<void> service_ref::stop(const error& reason) {
  post([this, reason] { owner_->stop(reason); });
  return observe(ended_.get_future());
}

std::shared_ptr<void> service_ref::schedule(duration delay, task work) {
  std::pair key{now() + bounded_wait(delay), ++last_timer_};
  timers_[key] = std::move(work);
  set_alarm();
  return {this, [self = shared_from_this(), key](const void*) {
            auto ended = self->timers_.extract(key);
          }};
}

/// The loop has one timer for the earliest of these, so that most timers cost no other thread.
void service_ref::set_alarm() {
  if (timers_.empty() || timers_.begin()->first.first >= alarm_time_ || !alarm_)
    return;
  alarm_time_ = timers_.begin()->first.first;
  auto ring = [weak = weak_from_this()] {
    if (auto self = weak.lock())
      self->post([&own = *self] { own.run_due_timers(); });
  };
  loop_->post([&loop = *loop_, alarm = alarm_, when = alarm_time_, ring] {
    *alarm = {loop, when - now(), ring};
  });
}

void service_ref::run_due_timers() {
  for (auto present = now(); !timers_.empty() && timers_.begin()->first.first <= present;)
    timers_.extract(timers_.begin()).mapped()();
  alarm_time_ = moment::max();
  set_alarm();
}

} // namespace shardwire
