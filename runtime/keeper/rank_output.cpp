#include "shardwire/runtime/keeper/rank_output.hpp"

#include <fcntl.h>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

constexpr size_t kept_lines = 20;
constexpr size_t kept_length = 1000;

/// A short token is hidden only where it is a whole word, since it may be part of many others.
void hide_token(std::string& text, const std::string& token) {
  constexpr std::string_view mark = "[token]";
  auto is_in_word = [&](size_t at) {
    return token.size() < 8 && at < text.size() &&
           std::isalnum(static_cast<unsigned char>(text[at])) != 0;
  };
  for (size_t at = 0; !token.empty() && (at = text.find(token, at)) != std::string::npos; ++at)
    if (!is_in_word(at - 1) && !is_in_word(at + token.size())) {
      text.replace(at, token.size(), mark);
      at += mark.size() - 1;
    }
}

} // namespace

expected<std::array<unique_fd, 2>> rank_output::open(event_loop& loop) {
  std::array<unique_fd, 2> writing;
  for (size_t stream : {0, 1}) {
    int ends[2];
    if (::pipe2(ends, O_CLOEXEC) != 0)
      return fail(errc::limit, "cannot make a pipe: {}; raise `ulimit -n`", errno_text(errno));
    ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
    pipes_[stream] = {loop, unique_fd{ends[0]}};
    writing[stream].reset(ends[1]);
    watch(stream);
  }
  return writing;
}

void rank_output::watch(size_t stream) {
  if (!pipes_[stream])
    return;
  if (file_.is_full()) {
    pauses_[stream] = {*executor::current(), std::chrono::milliseconds{50},
                       [this, stream] { watch(stream); }};
    return;
  }
  pipes_[stream].when_readable([this, stream] {
    auto each = [&](std::string text) { take(stream, std::move(text)); };
    auto outcome = readers_[stream].read(pipes_[stream].get(), each);
    flush_file();
    if (outcome == line_reader::outcome::ended)
      return pipes_[stream].close();
    log_.when_room([weak = weak_from_this(), stream] {
      if (auto self = weak.lock())
        self->watch(stream);
    });
  });
}

void rank_output::drain() {
  for (size_t stream : {0, 1}) {
    auto each = [&](std::string text) { take(stream, std::move(text)); };
    // Bounded, since a process that the rank left behind may go on writing.
    for (int reads = 0; reads < 16 && pipes_[stream]; ++reads)
      if (readers_[stream].read(pipes_[stream].get(), each) != line_reader::outcome::more)
        break;
    readers_[stream].finish(each);
    pipes_[stream].close();
  }
  flush_file();
}

void rank_output::flush_file() {
  if (auto written = file_.flush(); !written)
    log_.add({rank_, true, "shardwire: " + written.error().cause});
}

void rank_output::take(size_t stream, std::string text) {
  hide_token(text, token_);
  file_.add_line(text);
  last_.push_back(text.substr(0, kept_length));
  if (last_.size() > kept_lines)
    last_.pop_front();
  if (stream == 1)
    look_for_exception(last_.back());
  log_.add({rank_, stream == 1, std::move(text)});
}

void rank_output::look_for_exception(const std::string& text) {
  constexpr std::string_view what = "  what():  ";
  bool ends_traceback = is_in_traceback_ && !text.starts_with(' ');
  is_in_traceback_ = text.starts_with("Traceback (most recent call last)") ||
                     (is_in_traceback_ && !ends_traceback);
  if (text.starts_with(what) || text.starts_with("terminate called") || ends_traceback) {
    exception_ = text.substr(text.starts_with(what) ? what.size() : 0);
    lines_since_exception_ = 0;
  } else if (++lines_since_exception_ > static_cast<int>(kept_lines)) {
    exception_.clear(); // It went on, so that was not its end.
  }
}

} // namespace shardwire
