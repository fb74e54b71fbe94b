#include "shardwire/services/store/switchboard.hpp"

namespace shardwire::storage {

void switchboard::send(const volume_handle& volume, const request& asked, handler done) {
  auto& line = line_to_[volume.id];
  if (line == 0)
    line = box_.dial(volume.owner, actor_name(volume), *this);
  auto& open = dialled_[line];
  open.volume = volume.id;
  open.waiting[++last_ticket_] = std::move(done);
  unsent_[line].push_back({last_ticket_, {}, encode_variant(asked)});
}

void switchboard::tell(const volume_handle& volume, const request& told) {
  if (auto line = line_to_.find(volume.id); line != line_to_.end())
    unsent_[line->second].push_back({0, {}, encode_variant(told)});
}

void switchboard::request_with_retry(const volume_handle& volume, const request& asked,
                                     std::function<void(bool)> done) {
  request_with_retry(volume, asked, std::move(done), duration{});
}

void switchboard::request_with_retry(const volume_handle& volume, const request& asked,
                                     std::function<void(bool)> done, duration pause) {
  send(volume, asked, [=, this, done = std::move(done)](const expected<std::string>& answered) {
    if (answered || answered.error().is_peer_gone)
      return done(answered.has_value());
    // A lost line proves nothing, but the next dial may. So the first retry comes at once.
    auto longer =
        std::clamp<duration>(4 * pause, std::chrono::milliseconds{20}, std::chrono::seconds{5});
    retries_.emplace(now() + pause, [=, this] { request_with_retry(volume, asked, done, longer); });
  });
}

void switchboard::reply(const caller& from, std::optional<error> failure, std::string body) {
  if (from.ticket != 0)
    unsent_[from.line].push_back({from.ticket, std::move(failure), std::move(body), true});
}

void switchboard::flush() {
  while (!retries_.empty() && box_.is_due(retries_.begin()->first))
    retries_.extract(retries_.begin()).mapped()();
  for (const auto& [line, notes] : std::exchange(unsent_, {}))
    box_.send(line, encode(notes));
}

void switchboard::receive(line_id line, std::string_view bytes) {
  std::vector<note> notes;
  if (!decode(bytes, notes)) {
    box_.hang_up(line);
    return lose(line, unreadable_message());
  }
  for (auto& [ticket, failure, body, is_answer] : notes) {
    if (is_answer) {
      auto open = dialled_.find(line);
      if (open == dialled_.end())
        continue;
      auto waiting = open->second.waiting.extract(ticket);
      if (waiting && failure)
        waiting.mapped()(unexpected{*failure});
      else if (waiting)
        waiting.mapped()(std::move(body));
    } else if (auto asked = decode_variant<request>(body); asked && on_request) {
      on_request({line, ticket}, std::move(*asked));
    } else {
      refuse({line, ticket}, unreadable_message());
    }
  }
}

void switchboard::lose(line_id line, const error& reason) {
  auto ended = dialled_.extract(line);
  if (!ended && on_caller_lost)
    on_caller_lost(line);
  if (!ended)
    return;
  line_to_.erase(ended.mapped().volume);
  auto failure = reason;
  if (reason.code == errc::not_found || reason.code == errc::stale_handle) {
    failure = {errc::stale_handle, "it was closed or restarted"};
    // A process that knows no volume of that id has closed it.
    failure.is_peer_gone = reason.is_peer_gone || reason.code == errc::not_found;
  }
  for (const auto& [ticket, done] : ended.mapped().waiting)
    done(unexpected{failure});
}

} // namespace shardwire::storage
