#include "shardwire/runtime/keeper/keeper.hpp"

#include <sys/wait.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/liveness.hpp"
#include "shardwire/runtime/keeper/rank_specs.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {
namespace {

using namespace std::chrono_literals;

constexpr duration time_to_be_heard = 1500ms;

json news_since(int64_t asked, int64_t now, const std::map<int64_t, kept_rank>& ranks) {
  keeper_news news{now};
  for (const auto& [number, one] : ranks)
    if (one.version > asked)
      news.ranks.push_back(one.state());
  return news;
}

} // namespace

keeper::keeper(std::shared_ptr<rpc_endpoint> calls, keeper_orders orders, unique_fd probe,
               task released)
    : orders_(std::move(orders)),
      log_(calls->loop()),
      around_{std::move(calls), log_, job_, orders_.token,
              [this](kept_rank& rank) { note_change(rank); }},
      released_(std::move(released)),
      signals_(around_.calls->loop(), std::move(probe), [this](int number) {
        for (const auto& entry : ranks_)
          entry.second.pass_on(number);
      }) {
  around_.calls->serve(keeper_service, [this](const rpc_endpoint::call& asked) { answer(asked); });
  around_.calls->serve(process_service, [](const rpc_endpoint::call& asked) {
    if (asked.endpoint == "ping")
      asked.reply(json{});
  });
  around_.calls->serve(arguments_service, [this](const rpc_endpoint::call& asked) {
    asked.reply(arguments_.answer(asked));
  });
  around_.calls->on_loss([this](uint64_t caller) { lose(caller); });
}

void keeper::answer(const rpc_endpoint::call& asked) {
  const auto& endpoint = asked.endpoint;
  auto arguments = asked.arguments();
  if (asked.caller == owner_)
    owners_grace_.reset();
  if (endpoint == "output")
    return log_.follow(asked);
  if (endpoint == "log")
    return read_log(asked);
  if (endpoint == "signal") {
    asked.reply(json{});
    return take_signal(arguments, signal_source::launcher);
  }
  if (endpoint == "start")
    return asked.reply(start(asked));
  if (endpoint == "states") {
    if (arguments.get<int64_t>() >= version_) {
      watchers_[asked.caller] = asked;
      return;
    }
    watchers_.try_emplace(asked.caller);
    return asked.reply(news_since(arguments.get<int64_t>(), version_, ranks_));
  }
  if (endpoint == "release") {
    is_detached_ = true;
    log_.set_owner(owner_ = 0);
    released_();
    note_change(ranks_.begin()->second); // They may have finished already.
    return asked.reply(json{});
  }
  if (arguments.contains("rank"))
    return asked.reply(answer_rank(endpoint, arguments));
  if (endpoint == "respawn" && is_ending_)
    return asked.reply(fail(errc::cancelled, "the mesh is ending; launch another"));
  auto result = json::array();
  std::chrono::milliseconds grace{arguments.value("grace_ms", int64_t{0})};
  for (int64_t number : arguments.at("ranks")) {
    auto& rank = ranks_.at(number);
    if (endpoint == "respawn")
      result.push_back({number, rank.respawn()});
    else if (endpoint == "tail")
      result.push_back({number, rank.last_lines()});
    else if (endpoint == "stop")
      rank.stop(grace);
    else
      return asked.reply(fail(errc::protocol, "a keeper cannot {}; run one release", endpoint));
  }
  asked.reply(result);
  if (arguments.value("all", false))
    end(grace);
}

expected<json> keeper::answer_rank(const std::string& endpoint, const json& arguments) {
  auto& rank = ranks_.at(arguments["rank"].get<int64_t>());
  if (endpoint == "actors") {
    if (arguments.at("generation") == rank.state().generation) {
      arguments_.note_actors(rank.state().rank, rank.actors, arguments.at("actors"));
      rank.actors = arguments.at("actors");
    }
    return json{};
  }
  SHARDWIRE_CHECK(rank.check_joining(arguments.at("generation")));
  if (endpoint == "hello") {
    arguments_.keep_only(rank.state().rank, rank.actors);
    return json{{"record", job_.record}, {"actors", rank.actors}};
  }
  rank.join(arguments.at("address"));
  return json{};
}

expected<json> keeper::start(const rpc_endpoint::call& asked) {
  if (!ranks_.empty() || is_ending_)
    return fail(errc::invalid_argument, "this keeper has had its job; launch another");
  job_ = asked.arguments();
  log_.set_owner(owner_ = asked.caller);
  if (::chdir(job_.directory.c_str()) == 0)
    job_.environment["PWD"] = job_.directory;
  else
    log_.add({-1, true,
              fmt::format("{} has no folder {}, so its ranks start in their default one",
                          own_host_name(), job_.directory)});
  auto warn = [this](const std::string& text) { log_.add({-1, true, "shardwire: " + text}); };
  for (auto& [number, spec] : rank_specs(job_, orders_, warn)) {
    rank_state first{.rank = number, .host = own_host_name()};
    auto& rank = ranks_.try_emplace(number, around_, first, std::move(spec)).first->second;
    auto opened = open_log(rank);
    if (!opened && !job_.log_folder.empty())
      return unexpected{opened.error()};
    if (!opened) // A host with no home folder to write to can still run the rank.
      log_.add({number, true, "shardwire: " + opened.error().cause});
    if (auto started = rank.start(); !started)
      return unexpected{error{started.error().code, started.error().cause, own_host_name()}};
    note_change(rank);
  }
  return json{};
}

expected<void> keeper::open_log(kept_rank& rank) {
  std::filesystem::path folder = job_.log_folder;
  bool is_default = folder.empty();
  if (is_default && job_.record.name.empty())
    return {};
  if (is_default && !log_folder_claim_) {
    SHARDWIRE_TRY(claim, stored_logs::claim_default_folder(job_.record.name));
    log_folder_claim_ = std::move(claim);
  }
  if (std::error_code ignored; is_default)
    folder = stored_logs::default_folder(job_.record.name);
  else
    std::filesystem::create_directories(folder, ignored);
  return rank.log().open(stored_logs::file_in(folder, rank.state().rank), is_default);
}

void keeper::read_log(const rpc_endpoint::call& asked) {
  log_request request = asked.arguments();
  if (ranks_.empty()) // Its name is stored a moment before it is given its job.
    return asked.reply(json(log_page{}));
  auto& rank = ranks_.at(request.rank);
  if (request.follows)
    followed_until_ = std::chrono::steady_clock::now() + 500ms;
  rank.log().read(request, [asked, has_ended = rank.state().has_ended()](expected<log_page> page) {
    if (page)
      page->has_ended = has_ended;
    asked.reply(page.map([](const log_page& found) { return json(found); }));
  });
}

void keeper::take_signal(int number, signal_source source) {
  if (number == SIGTERM) {
    bool was_signalled = is_ending_;
    has_schedulers_grace_ = has_schedulers_grace_ || source == signal_source::keeper;
    auto grace = std::chrono::milliseconds{job_.grace_ms} + signals_.delay();
    for (auto& entry : ranks_)
      entry.second.stop_unsignalled(grace);
    is_hurried_ = true;
    end(grace);
    if (owners_grace_)
      give_up_on_owner();
    if (was_signalled)
      return;
  }
  signals_.note(number, source);
}

void keeper::lose(uint64_t caller) {
  watchers_.erase(caller);
  if (caller != owner_)
    log_.forget(caller);
  else if (is_hurried_)
    give_up_on_owner();
  else // It may only have taken this process for frozen. Its death also ends standard input.
    owners_grace_.emplace(around_.calls->loop(), 60s, [this] { give_up_on_owner(); });
}

void keeper::give_up_on_owner() {
  log_.forget(owner_);
  log_.set_owner(owner_ = 0);
  if (!has_schedulers_grace_)
    end(hurried_grace);
  owners_grace_.reset();
}

void keeper::note_end_of_input() {
  if (!has_schedulers_grace_)
    hurry();
}

void keeper::hurry() {
  has_schedulers_grace_ = false;
  is_hurried_ = true;
  owners_grace_ ? give_up_on_owner() : end(hurried_grace);
}

void keeper::reap_children() {
  for (siginfo_t child{};
       ::waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0 && child.si_pid != 0;
       child = {}) {
    auto found = std::find_if(ranks_.begin(), ranks_.end(), [&](const auto& entry) {
      return entry.second.has_process() && entry.second.state().pid == child.si_pid;
    });
    if (found != ranks_.end())
      found->second.bury();
    else
      reap(child.si_pid);
  }
}

void keeper::note_change(kept_rank& rank) {
  rank.version = ++version_;
  // Bad news goes at once. Joins come in crowds, and go together.
  if (rank.state().phase != rank_phase::running)
    send_news();
  else if (!news_timer_)
    news_timer_.emplace(around_.calls->loop(), 5ms, [this] { send_news(); });
  auto is_finished = [](const auto& entry) {
    return entry.second.state().phase == rank_phase::finished;
  };
  if (is_detached_ && std::all_of(ranks_.begin(), ranks_.end(), is_finished))
    end(hurried_grace);
}

void keeper::send_news() {
  news_timer_.reset();
  for (auto& [caller, question] : watchers_)
    if (question && question->arguments() < version_) {
      question->reply(news_since(question->arguments(), version_, ranks_));
      question.reset();
    }
}

void keeper::end(duration grace) {
  bool is_first = !std::exchange(is_ending_, true);
  end_by_ = std::min(end_by_, std::chrono::steady_clock::now() + grace + time_to_be_heard);
  for (auto& [number, rank] : ranks_)
    rank.stop(grace);
  if (is_first)
    end_when_heard();
}

void keeper::end_when_heard() {
  bool is_logged =
      std::ranges::all_of(ranks_, [](auto& entry) { return entry.second.is_logged(); });
  auto now = std::chrono::steady_clock::now();
  bool is_heard = is_logged && log_.is_delivered() && !news_timer_ && now >= followed_until_ &&
                  std::all_of(watchers_.begin(), watchers_.end(),
                              [](auto& entry) { return entry.second.has_value(); });
  bool is_empty = std::none_of(ranks_.begin(), ranks_.end(),
                               [](auto& entry) { return entry.second.has_process(); });
  if (is_empty) // The rest of the grace is of no use.
    end_by_ = std::min(end_by_, now + hurried_grace + time_to_be_heard);
  // An owner that lives gets all of the output, however slowly it reads.
  if ((is_heard && is_empty) ||
      (now >= end_by_ && (owner_ == 0 || log_.is_delivered() || is_hurried_)))
    return ended_.set({});
  end_timer_ = {around_.calls->loop(), 5ms, [this] { end_when_heard(); }};
}

} // namespace shardwire
