// `shardwire logs`.

#include <unistd.h>

#include <iostream>
#include <set>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/runtime/keeper/stored_logs.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"

namespace shardwire {
namespace {

expected<stored_logs::index> find_logs(const std::string& name) {
  auto record = mesh_files::load(name);
  auto index = stored_logs::load_index(name);
  if (index && (!record || record->id == index->record.id))
    return index;
  if (record && record->keepers.empty())
    return fail(errc::invalid_argument,
                "another launcher started mesh '{}', so Shardwire has no logs of it; see that "
                "launcher's output",
                name);
  return record.map([](const auto& found) { return stored_logs::index{found}; });
}

/// Of a list such as "0,4-7". The empty list has all.
expected<std::set<int64_t>> chosen_ranks(const std::string& list, int64_t count) {
  auto text = list.empty() ? fmt::format("0-{}", count - 1) : list;
  std::set<int64_t> ranks;
  for (auto range : split(text, ',')) {
    auto ends = split(range, '-');
    auto first = parse_integer(ends.front());
    auto last = parse_integer(ends.back());
    if (ends.size() > 2 || !first || !last || *first > *last || *last >= count)
      return fail(errc::invalid_argument, "--rank is '{}'; name ranks from 0 to {}, as in 0,2-3",
                  list, count - 1);
    for (auto rank = *first; rank <= *last; ++rank)
      ranks.insert(rank);
  }
  return ranks;
}

/// Reads each log through its keeper, since hosts need not share a file system. Once a keeper does
/// not answer, it reads what this host can see of the files.
class log_reader {
public:
  log_reader(std::shared_ptr<rpc_endpoint> calls, stored_logs::index where)
      : calls_(std::move(calls)), where_(std::move(where)) {}

  expected<log_page> read(const log_request& request) {
    const auto& record = where_.record;
    auto keeper = record.keeper_of(request.rank);
    if (!losses_.contains(keeper)) {
      auto said = finish(calls_->ask(record.keepers[keeper], keeper_service, "log", request));
      if (said || said.error().code == errc::cancelled)
        return said.and_then(value_as<log_page>);
      losses_[keeper] = said.error();
    }
    auto folder = where_.folder.empty() ? stored_logs::default_folder(record.name)
                                        : std::filesystem::path{where_.folder};
    auto page = stored_logs::read(stored_logs::file_in(folder, request.rank), request);
    const auto& loss = losses_[keeper];
    // One that has ended needs no keeper, and a keeper that answered until now has sent it all.
    if (!page && loss.is_peer_gone && request.from.inode != 0)
      return log_page{.next = request.from, .has_ended = true};
    auto host = record.hosts.empty() ? "its host" : record.hosts[keeper];
    if (!page)
      return fail(
          errc::io, "the log of rank {} is not on this host, and {}; see {} on {}", request.rank,
          loss.is_peer_gone ? "the mesh no longer runs on the rank's host" : to_string(loss),
          folder.string(), host);
    if (request.follows && !loss.is_peer_gone && page->text.empty())
      return fail(errc::peer_lost, "cannot follow rank {} on {}: {}", request.rank, host,
                  to_string(loss));
    page->has_ended = loss.is_peer_gone;
    return page;
  }

private:
  std::shared_ptr<rpc_endpoint> calls_;
  stored_logs::index where_;
  std::map<size_t, error> losses_;
};

/// Shows what a log has now, and moves the request on. Gives whether its rank may write more.
expected<bool> show_log(log_reader& reader, log_request& request, const output_handler& show) {
  // When following, a rank that writes without pause must not keep the others waiting.
  for (bool is_first = request.from.inode == 0;;) {
    SHARDWIRE_TRY(page, reader.read(request));
    if (page.follows_gap)
      show({{request.rank}, false, "shardwire: lines were dropped from the log before this one"});
    for (std::string_view rest = page.text; !rest.empty();) {
      auto line = rest.substr(0, rest.find('\n'));
      show({{request.rank}, false, std::string{line}});
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    }
    request.from = page.next;
    if (!page.has_more || (!is_first && !page.has_ended))
      return !page.has_ended;
  }
}

} // namespace

expected<void> run_logs(const logs_arguments& arguments, const settings& options, bool as_json) {
  if (as_json && arguments.follows)
    return fail(
        errc::invalid_argument,
        "--json prints one object, so it cannot follow a log; leave out --json or --follow");
  end_soon_after_interrupt();
  SHARDWIRE_TRY(where, find_logs(arguments.name));
  SHARDWIRE_TRY(ranks, chosen_ranks(arguments.ranks, where.record.shape.ranks()));
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  SHARDWIRE_TRY(host, wire->meshes());
  log_reader reader{host->calls, std::move(where)};
  std::vector<log_request> open;
  open.reserve(ranks.size());
  for (auto rank : ranks)
    open.push_back({.rank = rank, .tail = arguments.tail, .follows = arguments.follows});
  auto lines = json::array();
  output_handler show = [&](const output_line& line) {
    if (as_json)
      lines.push_back({{"rank", line.ranks.front()}, {"text", line.text}});
    else
      std::cout << text_for_stream(line, STDOUT_FILENO) << '\n';
  };
  expected<void> outcome;
  while (!open.empty() && std::cout.flush()) {
    std::vector<log_request> still_open;
    for (auto& request : open) {
      auto goes_on = show_log(reader, request, show);
      if (!check_interrupt() && std::cout.flush())
        rethrow_interrupt();
      // The other ranks' logs are still of use.
      if (!goes_on && outcome)
        outcome = unexpected{goes_on.error()};
      if (goes_on.value_or(false) && arguments.follows)
        still_open.push_back(request);
    }
    open = std::move(still_open);
    if (!open.empty() && std::cout.flush())
      std::this_thread::sleep_for(std::chrono::milliseconds{200});
  }
  if (as_json && outcome)
    std::cout << dump({{"name", arguments.name}, {"lines", lines}}) << '\n';
  return outcome;
}

} // namespace shardwire
