#include "shardwire/transport/service.hpp"

#include "shardwire/transport/wire.hpp"

namespace shardwire {
namespace {

struct service_session final : session {
  void revoke(uint64_t) override {}
  void close() override {
    std::shared_ptr {
      control
      } -> close();
  }

  std::shared_ptr<control_connection> control;
};

} // namespace

void service_client::call(control_type type, std::string payload, callback<std::string> done) {
  waiting_.push_back(std::move(done));
  if (control_)
    return control_->send(type, payload);
  unsent_.emplace_back(type, std::move(payload));
  if (unsent_.size() == 1)
    context_.door.dial(peer_, std::string{service_purpose},
                       [self = shared_from_this()](expected<connection> dialled) {
                         self->connected(std::move(dialled));
                       });
}

void service_client::connected(expected<connection> dialled) {
  if (!dialled)
    return close(dialled.error());
  if (!on_closed_)
    return;
  auto self = shared_from_this();
  control_ = std::make_shared<control_connection>(context_.loop, std::move(dialled->socket));
  control_->start(
      [self](control_message& message) {
        if (message.type != control_type::reply || self->waiting_.empty())
          return false;
        auto done = std::move(self->waiting_.front());
        self->waiting_.pop_front();
        done(std::move(message.payload));
        return true;
      },
      [self](const error& reason) { self->close(reason); });
  for (const auto& [type, payload] : std::exchange(unsent_, {}))
    control_->send(type, payload);
}

void service_client::close(const error& reason) {
  auto self = shared_from_this();
  if (control_)
    control_->close();
  if (on_closed_)
    std::exchange(on_closed_, {})();
  for (const auto& done : std::exchange(waiting_, {}))
    done(unexpected{reason});
}

void session_table::open(const backend_context& context, const backend_list& backends) {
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
            [this, opened](control_message& request) { return answer(*opened->control, request); },
            [](const error&) {});
        add(accepted.id, opened);
      });
}

void session_table::add(uint64_t id, const std::shared_ptr<session>& opened) {
  std::erase_if(sessions_, [](const auto& entry) { return entry.second.expired(); });
  sessions_[id] = opened;
}

bool session_table::answer(control_connection& control, const control_message& request) {
  std::vector<uint64_t> ids;
  if (request.type != control_type::fence || !decode(request.payload, ids))
    return false;
  for (auto id : ids)
    if (auto entry = sessions_.extract(id))
      if (auto fenced = entry.mapped().lock())
        fenced->close();
  control.send(control_type::reply, {});
  return true;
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
