#include "shardwire/base/system/timeline.hpp"

#include <unistd.h>

#include <array>
#include <fstream>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {

void timeline::add(const std::string& track, std::string name, moment start, details more,
                   bool is_essential) {
  std::lock_guard lock{mutex_};
  if (offered_spans_++ < most_spans || is_essential)
    tracks_[track].push_back({std::move(name), start, now(), std::move(more)});
}

expected<void> timeline::write_into(const std::filesystem::path& folder,
                                    const std::string& kind) const {
  using namespace std::chrono;
  // By the wall clock, so that the files of several processes line up.
  auto offset = system_clock::now().time_since_epoch() - now().time_since_epoch();
  auto stamp = [&](moment when) {
    return duration_cast<microseconds>(when.time_since_epoch() + offset).count();
  };
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  auto pid = ::getpid();
  auto events = json::array(
      {{{"ph", "M"}, {"pid", pid}, {"name", "process_name"}, {"args", {{"name", host.data()}}}}});
  std::unique_lock lock{mutex_};
  int rows = 0;
  for (const auto& [track, spans] : tracks_) {
    std::multimap<moment, const span*> by_start;
    for (const auto& one : spans)
      by_start.emplace(one.start, &one);
    // Spans on one row may not overlap, so a track takes as many rows as it needs.
    std::multimap<moment, int> free_from;
    for (const auto& [start, one] : by_start) {
      bool has_room = !free_from.empty() && free_from.begin()->first <= start;
      int row = has_room ? free_from.extract(free_from.begin()).mapped() : ++rows;
      free_from.emplace(one->end, row);
      if (!has_room)
        events.push_back({{"ph", "M"},
                          {"pid", pid},
                          {"tid", row},
                          {"name", "thread_name"},
                          {"args", {{"name", track}}}});
      events.push_back({{"ph", "X"},
                        {"pid", pid},
                        {"tid", row},
                        {"name", one->name},
                        {"ts", stamp(start)},
                        {"dur", stamp(one->end) - stamp(start)},
                        {"args", one->more}});
    }
  }
  json document{{"traceEvents", std::move(events)}, {"otherData", {{"spans", offered_spans_}}}};
  lock.unlock();
  auto path = folder / fmt::format("{}-{}-{}-{}.json", kind, stamp(now()), host.data(), pid);
  std::error_code seen_below;
  std::filesystem::create_directories(folder, seen_below);
  if (!(std::ofstream{path} << dump(document) << '\n' << std::flush))
    return fail(errc::io, "cannot write {}: {}; check the setting trace_dir", path.string(),
                errno_text(errno));
  return {};
}

} // namespace shardwire
