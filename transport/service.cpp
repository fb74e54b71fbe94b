#include "shardwire/transport/service.hpp"

#include "shardwire/transport/wire.hpp"

namespace shardwire {

void service_client::request(call one) {
  if (control_) {
    if (one.sending && !one.sending())
      return;
    waiting_.push_back(std::move(one.done));
    return control_->send(one.type, one.payload);
  }
  unsent_.push_back(std::move(one));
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
        service_reply reply;
        if (message.type != control_type::reply || self->waiting_.empty() ||
            !decode(message.payload, reply))
          return false;
        auto done = std::move(self->waiting_.front());
        self->waiting_.pop_front();
        done(reply);
        return true;
      },
      [self](const error& reason) { self->close(reason); });
  for (auto& one : std::exchange(unsent_, {}))
    request(std::move(one));
}

void service_client::close(const error& reason) {
  auto self = shared_from_this();
  if (control_)
    control_->close();
  if (on_closed_)
    std::exchange(on_closed_, {})();
  for (const auto& done : std::exchange(waiting_, {}))
    done(unexpected{reason});
  for (const auto& one : std::exchange(unsent_, {}))
    one.done(unexpected{reason});
}

} // namespace shardwire
