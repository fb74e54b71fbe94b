#include "shardwire/runtime/member/process_agent.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"
#include "shardwire/services/store/exit_lines.hpp"

namespace shardwire {
namespace {

future<json> now(expected<json> result) {
  return future<json>::of(std::move(result));
}

} // namespace

process_agent::process_agent(runtime_ref wire, const mesh_host& host, actor_types types,
                             proc_mesh procs, rank_identity own)
    : wire_(std::move(wire)),
      system_(host.system),
      calls_(host.calls),
      log_(host.log),
      has_stuck_actors_(host.has_stuck_actors),
      types_(std::move(types)),
      procs_(std::move(procs)),
      own_(own) {}

void process_agent::open(const json& earlier) {
  if (ended().done())
    return;
  calls_->serve(process_service, [self = shared_from_this()](const rpc_endpoint::call& asked) {
    if (asked.endpoint != "wait")
      self->answer(asked.endpoint, asked.arguments()).on_done([asked](const auto& said) {
        asked.reply(said);
      });
  });
  auto warn = [log = log_](const expected<void>& made) {
    if (!made)
      log->warn("after a restart: " + to_string(made.error()));
  };
  for (const auto& order : earlier)
    if (auto actor = make_actor(order))
      actor->made().on_done(warn);
    else
      warn(unexpected{actor.error()});
  for (auto& one : actors_)
    one.is_made = true;
  if (const auto& record = mesh_access::directory(procs_)->record; !record.keepers.empty())
    watch_liveness(calls_, record.keepers[record.keeper_of(own_.rank)],
                   [ended = ended_](liveness found) {
                     if (found != liveness::gone)
                       return true;
                     storage::count_exit_as_failure();
                     ended.set({});
                     return true;
                   });
}

future<json> process_agent::answer(const std::string& endpoint, const json& arguments) {
  if (endpoint == "ping")
    return now(json{});
  if (endpoint == "spawn")
    return spawn(arguments);
  if (endpoint == "stop_actor")
    return stop_actor(arguments);
  if (endpoint == "find_actor")
    return now(find_actor(arguments.at("name")));
  if (endpoint == "buffers")
    return now(json(wire_.buffers()));
  if (endpoint == "segments")
    return now(json(wire_.registrations()));
  if (endpoint == "metrics")
    return wire_.metrics().then([](const auto& figures) { return expected<json>{figures}; });
  if (endpoint == "locate")
    return wire_.locate(arguments.get<std::vector<peer_id>>()).then([](const auto& group) {
      return expected<json>{json(group.peers)};
    });
  json result;
  if (endpoint == "exit") {
    storage::count_exit_as_failure();
    ended_.set({});
  } else if (endpoint == "types") {
    for (const auto& [name, type] : types_.by_name)
      result[name] = type.describe_endpoints();
  } else if (endpoint == "actors") {
    for (const auto& [order, actor, is_made] : actors_)
      result.emplace_back(actor.describe(order["type"]))["name"] = order["name"];
  } else {
    return now(fail(errc::protocol, "a process cannot {}; run one release", endpoint));
  }
  return now(result);
}

expected<json> process_agent::find_actor(const std::string& name) const {
  std::vector<std::string> names;
  for (const auto& [order, actor, is_made] : actors_)
    if (names.emplace_back(order["name"]) == name)
      return order["view"];
  return fail(
      errc::not_found, "it has no actor '{}'; {}", name,
      names.empty() ? "spawn one" : "did you mean " + nearest_names(name, names, 1).front() + "?");
}

expected<hosted_actor> process_agent::make_actor(const json& order) {
  std::string name = order.at("name");
  std::string type = order.at("type");
  if (type == "python" && !types_.by_name.contains(type))
    return fail(errc::not_found,
                "its program hosts no Python actors; launch `python -m shardwire.rank`");
  if (!types_.by_name.contains(type)) {
    std::vector<std::string> names;
    names.reserve(types_.by_name.size());
    for (const auto& [known, one] : types_.by_name)
      names.push_back(known);
    return fail(errc::not_found, "its program has no actor type '{}'; did you mean {}?", type,
                nearest_names(type, names, 1).front());
  }
  if (find_actor(name))
    return fail(errc::invalid_argument,
                "it has an actor '{}' already; stop that, or choose another name", name);
  auto peers =
      mesh_access::make<actor_mesh>(mesh_access::directory(procs_), order.at("view"), name);
  auto rank = std::find(peers.processes().begin(), peers.processes().end(), own_.rank) -
              peers.processes().begin();
  hosted_actor actor{system_,
                     calls_,
                     types_.by_name[type],
                     {wire_, peers, rank, procs_, own_.rank, own_.generation, own_.device},
                     order.at("arguments")};
  actors_.push_back({order, actor});
  calls_->serve(name, [actor](const rpc_endpoint::call& asked) { actor.take(asked); });
  return actor;
}

future<json> process_agent::spawn(const json& order) {
  auto actor = make_actor(order);
  if (!actor)
    return now(unexpected{actor.error()});
  // Only then, or a constructor that kills its process would do so in every life.
  promise<json> result;
  actor->made().on_done([result, self = shared_from_this(), id = order["id"]](const auto& made) {
    if (!made)
      return result.set(unexpected{made.error()});
    self->calls_->loop().post([=] {
      for (auto& one : self->actors_)
        one.is_made = one.is_made || one.order["id"] == id;
      self->tell_keeper().on_done([result](const auto&) { result.set(json{}); });
    });
  });
  return result.get_future();
}

future<json> process_agent::stop_actor(const json& which) {
  auto found = std::find_if(actors_.begin(), actors_.end(), [&](const auto& one) {
    return one.order["name"] == which.at("name") &&
           which.value("id", one.order["id"]) == one.order["id"];
  });
  if (found == actors_.end())
    return now(json{});
  calls_->serve(which["name"], {});
  std::erase_if(stopping_, [](const auto& old) { return old.stop(false).done(); });
  auto stopped = stopping_.emplace_back(found->actor).stop(false);
  actors_.erase(found);
  return chain(tell_keeper(), [stopped](const auto&) {
    return chain(stopped, [](const auto&) { return now(json{}); });
  });
}

/// So that this rank's next life has the same actors.
future<json> process_agent::tell_keeper() {
  const auto& record = mesh_access::directory(procs_)->record;
  if (record.keepers.empty() || ended().done())
    return now(json{});
  auto orders = json::array();
  for (const auto& one : actors_)
    if (one.is_made)
      orders.push_back(one.order);
  return calls_->ask(record.keepers[record.keeper_of(own_.rank)], keeper_service, "actors",
                     {{"rank", own_.rank}, {"generation", own_.generation}, {"actors", orders}});
}

void process_agent::begin_closing() {
  calls_->loop().run_and_wait([this] {
    ended_.set({});
    calls_->serve(process_service, {});
    for (const auto& one : std::exchange(actors_, {}))
      stopping_.push_back(one.actor);
    for (const auto& one : stopping_)
      one.stop(true);
  });
}

void process_agent::finish_closing() {
  auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{5};
  for (const auto& one : stopping_)
    if (!one.stop(true).wait_for(deadline - std::chrono::steady_clock::now()))
      *has_stuck_actors_ = true;
}

} // namespace shardwire
