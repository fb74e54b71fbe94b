#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire {
namespace {

using verdict = std::optional<expected<void>>;

bool is_this_process(const mesh_directory& mesh, const rank_state& state) {
  return state.address && state.address->incarnation == mesh.calls->self().incarnation;
}

/// Asks the keepers of those ranks, each about its own.
future<call_results> ask_keepers(mesh_directory& mesh, const dims& ranks,
                                 const std::string& endpoint,
                                 const json& arguments = json::object()) {
  std::map<size_t, dims> by_keeper;
  std::optional<size_t> own_keeper;
  for (auto rank : ranks) {
    by_keeper[mesh.record.keeper_of(rank)].push_back(rank);
    if (is_this_process(mesh, mesh.state(rank)))
      own_keeper = mesh.record.keeper_of(rank);
  }
  auto ask = [=, calls = mesh.calls, keepers = mesh.record.keepers](size_t keeper) {
    auto all = arguments;
    all["ranks"] = by_keeper.at(keeper);
    return calls->ask(keepers[keeper], keeper_service, endpoint, all);
  };
  std::vector<future<json>> pending;
  for (const auto& entry : by_keeper)
    if (entry.first != own_keeper)
      pending.push_back(ask(entry.first));
  if (own_keeper) // Last, since it will end this process.
    pending.push_back(chain(gather(pending), [=](const auto&) { return ask(*own_keeper); }));
  return gather(pending);
}

/// Of one rank's reason for not having an actor. One with no actors at all can suggest no name.
int usefulness(const error& why) {
  return why.code != errc::not_found ? 0 : why.cause.ends_with('?') ? 2 : 1;
}

/// Waits until each rank has joined, in at least the generation given for it.
future<void> await_joins(const std::shared_ptr<mesh_directory>& mesh,
                         const std::map<int64_t, int64_t>& generations, duration timeout) {
  auto missing = std::make_shared<std::map<int64_t, int64_t>>(generations);
  auto have_joined = [mesh, missing]() -> verdict {
    for (auto next = missing->begin(); next != missing->end();) {
      auto known = mesh->state(next->first);
      bool is_current = known.generation >= next->second;
      if (known.has_ended() && (is_current || known.phase == rank_phase::lost)) {
        auto failure = mesh->absence(known);
        if (known.phase != rank_phase::lost)
          failure.cause =
              fmt::format("it {}{}; have its program call join_mesh, and see its output",
                          known.describe(), known.address ? "" : " before it joined");
        return unexpected{failure};
      }
      bool has_joined = is_current && known.phase == rank_phase::running && known.address;
      next = has_joined ? missing->erase(next) : std::next(next);
    }
    return missing->empty() ? verdict{expected<void>{}} : std::nullopt;
  };
  return mesh->when(have_joined, timeout, [missing, timeout] {
    dims ranks;
    for (auto [rank, generation] : *missing)
      ranks.push_back(rank);
    return fail(
        errc::deadline,
        "rank {} did not join within {:g} s; have its program call join_mesh, or allow more time",
        ranks_text(ranks), std::chrono::duration<double>{timeout}.count());
  });
}

} // namespace

const std::string& proc_mesh::name() const {
  return directory_->record.name;
}

future<actor_mesh> proc_mesh::spawn(const std::string& name, const std::string& type,
                                    const json& arguments) const {
  if (auto fits = check_name(name, "an actor"); !fits)
    return failed_future<actor_mesh>(fits.error());
  auto services = mesh_access::services(*this);
  auto made = mesh_access::make<actor_mesh>(directory_, *view_, name);
  json identity{{"name", name}, {"id", random_id()}};
  auto order = identity;
  order.update({{"type", type}, {"arguments", arguments}, {"view", *view_}});
  return chain(services.call("spawn", order), [=](const expected<call_results>& all) {
    auto outcome = all.and_then([](const auto& results) { return results.check(); });
    if (outcome)
      return future<actor_mesh>::of(made);
    return services.call("stop_actor", identity)
        .then(
            [outcome](const auto&) -> expected<actor_mesh> { return unexpected{outcome.error()}; });
  });
}

future<std::vector<actor_summary>> proc_mesh::list_actors() const {
  return mesh_access::services(*this).call("actors").then([*this](const call_results& all) {
    std::map<std::string, actor_summary> found;
    for (size_t i = 0; i < all.by_rank.size(); ++i)
      for (const auto& one : all.by_rank[i].value_or(json{}))
        found
            .try_emplace(one["name"], actor_summary{one["name"], one["type"], {}, one["endpoints"]})
            .first->second.processes.push_back(processes()[i]);
    expected<std::vector<actor_summary>> list;
    for (auto& [name, summary] : found)
      list->push_back(std::move(summary));
    return list;
  });
}

future<actor_mesh> proc_mesh::actors(const std::string& name) const {
  // The first to know decides, so that a frozen rank holds nothing up.
  promise<actor_mesh> result;
  auto why = std::make_shared<std::optional<error>>();
  mesh_access::services(*this)
      .stream("find_actor", {{"name", name}},
              [=, mesh = directory_](int64_t, const expected<json>& said) {
                if (auto view = said.and_then(value_as<mesh_view>))
                  result.set(mesh_access::make<actor_mesh>(mesh, *view, name));
                else if (!*why || usefulness(view.error()) > usefulness(**why))
                  *why = view.error();
              })
      .on_done([=](const expected<void>& ended) {
        if (!ended || *why)
          result.set(unexpected{ended ? **why : ended.error()});
      });
  return result.get_future();
}

std::vector<rank_state> proc_mesh::states() const {
  std::vector<rank_state> all;
  for (auto rank : processes())
    all.push_back(directory_->state(rank));
  return all;
}

future<void> proc_mesh::refresh() const {
  return directory_->refresh(processes());
}

void proc_mesh::on_change(std::function<void(const rank_state&)> listener) const {
  directory_->listen([view = view_, listener = std::move(listener)](const rank_state& news) {
    if (std::binary_search(view->processes.begin(), view->processes.end(), news.rank))
      listener(news);
  });
}

future<void> proc_mesh::ready(duration timeout) const {
  std::map<int64_t, int64_t> generations;
  for (auto rank : processes())
    generations[rank] = 0;
  return await_joins(directory_, generations, timeout);
}

future<void> proc_mesh::respawn(duration timeout) const {
  if (directory_->record.keepers.empty())
    return failed_future<void>({errc::invalid_argument,
                                "another launcher started this mesh, so Shardwire cannot respawn "
                                "its ranks; restart the job through that launcher"});
  return chain(
      ask_keepers(*directory_, processes(), "respawn"),
      [mesh = directory_, view = view_, timeout](const expected<call_results>& all) {
        using generations = std::map<int64_t, int64_t>;
        auto lists =
            all.and_then([](const auto& said) { return said.template values<generations>(); });
        if (!lists)
          return failed_future<void>(lists.error());
        generations next;
        for (auto& one : *lists)
          next.merge(one);
        return chain(await_joins(mesh, next, timeout), [mesh, view](const expected<void>& joined) {
          mesh->forget_failed_broadcasts({}, view->processes);
          return future<void>::of(joined);
        });
      });
}

future<void> proc_mesh::stop(duration grace) const {
  if (grace < duration{} || grace > std::chrono::hours{24})
    return failed_future<void>(
        {errc::invalid_argument, "the grace period is out of range; give 0 to 86,400 seconds"});
  auto grace_ms = std::chrono::ceil<std::chrono::milliseconds>(grace).count();
  bool is_all = size() == directory_->record.shape.ranks();
  bool has_keepers = !directory_->record.keepers.empty();
  directory_->watch_processes();
  auto asked = has_keepers ? ask_keepers(*directory_, processes(), "stop",
                                         {{"all", is_all}, {"grace_ms", grace_ms}})
                           : mesh_access::services(*this).call("exit");
  return chain(asked, [*this, is_all, has_keepers, grace](const expected<call_results>& all) {
    if (!all)
      return failed_future<void>(all.error());
    for (const auto& one : all->by_rank)
      if (!one && !one.error().is_peer_gone)
        return failed_future<void>(one.error());
    auto have_gone = [*this, is_all, has_keepers]() -> verdict {
      auto known = states();
      // A rank that stops its own mesh cannot see itself go.
      auto is_done = [&](auto& one) {
        return one.has_ended() || (!has_keepers && is_this_process(*directory_, one));
      };
      if (!std::all_of(known.begin(), known.end(), is_done) ||
          (is_all && has_keepers && !directory_->is_over()))
        return std::nullopt;
      if (is_all && !name().empty())
        mesh_files::remove(directory_->record);
      return expected<void>{};
    };
    return directory_->when(have_gone, grace + std::chrono::seconds{15}, [] {
      return fail(errc::deadline,
                  "the mesh's processes have not ended in time; check on them with `shardwire ps`");
    });
  });
}

future<mesh_locality> proc_mesh::locate() const {
  json addresses = json::array();
  for (const auto& known : states()) {
    if (known.phase != rank_phase::running || !known.address)
      return failed_future<mesh_locality>(make_failure(
          errc::peer_lost, "rank {} {}; use a slice without it", known.rank, known.describe()));
    addresses.push_back(*known.address);
  }
  auto first =
      mesh_access::make<actor_mesh>(directory_, {{}, {processes().front()}}, process_service);
  return first.call_one("locate", addresses).then([](const json& said) {
    return value_as<std::vector<locality>>(said).map([](const auto& peers) {
      return mesh_locality{group_locality{peers}.all_direct(), peers};
    });
  });
}

future<std::vector<expected<process_metrics>>> proc_mesh::metrics() const {
  return mesh_access::services(*this).call("metrics").then([](const call_results& all) {
    expected<std::vector<expected<process_metrics>>> list;
    for (const auto& one : all.by_rank)
      list->push_back(one.and_then(value_as<process_metrics>));
    return list;
  });
}

} // namespace shardwire
