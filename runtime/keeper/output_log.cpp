#include "shardwire/runtime/keeper/output_log.hpp"

namespace shardwire {
namespace {

constexpr int64_t capacity = 1 << 20;

int64_t cost_of(const rank_line& line) {
  return std::ssize(line.text) + 48;
}

} // namespace

void output_log::add(rank_line line) {
  bytes_ += cost_of(line);
  lines_.push_back(std::move(line));
  trim();
  if (!sender_ && !waiting_.empty())
    sender_.emplace(loop_, std::chrono::milliseconds{2}, [this] { send(); });
}

void output_log::follow(const rpc_endpoint::call& asked) {
  follower who{asked.caller, asked.arguments().at("follower")};
  int64_t next = asked.arguments().at("next");
  followers_[who] = next < 0 ? end() : next;
  waiting_[who] = asked;
  trim();
  send();
}

void output_log::forget(uint64_t caller) {
  auto is_its = [&](const auto& entry) { return entry.first.first == caller; };
  std::erase_if(followers_, is_its);
  std::erase_if(waiting_, is_its);
}

void output_log::set_owner(uint64_t caller) {
  if ((owner_ = caller) != 0)
    followers_.try_emplace({owner_, 0}, 0);
  trim();
}

void output_log::when_room(task work) {
  if (bytes_ <= capacity)
    work();
  else
    paused_.push_back(std::move(work));
}

void output_log::send() {
  sender_.reset();
  std::erase_if(waiting_, [this](const auto& entry) {
    auto from = std::max(followers_[entry.first], first_);
    if (from < end())
      entry.second.reply(
          json(output_page{end(), {lines_.begin() + (from - first_), lines_.end()}}));
    return from < end();
  });
}

void output_log::trim() {
  auto owner = followers_.find({owner_, 0});
  for (; bytes_ > capacity && (owner == followers_.end() || first_ < owner->second); ++first_) {
    bytes_ -= cost_of(lines_.front());
    lines_.pop_front();
  }
  if (bytes_ <= capacity)
    for (auto& work : std::exchange(paused_, {}))
      loop_.post(std::move(work));
}

} // namespace shardwire
