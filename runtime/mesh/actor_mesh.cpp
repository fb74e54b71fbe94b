#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/attachments.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire {
namespace {

using clock = std::chrono::steady_clock;

/// On the loop. A rank that is known to be gone, or whose queue is full, fails before this returns.
void send_encoded(const std::shared_ptr<mesh_directory>& mesh, std::span<const int64_t> ranks,
                  const std::string& actor, calls::encoded_call encoded, each_result each) {
  struct callees {
    std::vector<peer_id> addresses;
    std::vector<std::tuple<size_t, int64_t, mesh_directory::load*>> places;
  };
  auto all = std::make_shared<callees>();
  auto& loads = mesh->loads[actor];
  for (size_t i = 0; i < ranks.size(); ++i) {
    auto address = mesh->address_of(ranks[i]);
    if (!address) {
      each(i, unexpected{address.error()});
      continue;
    }
    auto& load = loads[ranks[i]];
    ++load.open;
    all->addresses.push_back(std::move(*address));
    all->places.emplace_back(i, ranks[i], &load);
  }
  mesh->calls->send(
      all->addresses, std::move(encoded),
      [mesh, all, each = std::move(each)](size_t callee, expected<json> result, int64_t backlog) {
        auto [index, rank, load] = all->places[callee];
        load->of_others = std::max<int64_t>(backlog - --load->open, 0);
        load->reported = clock::now();
        if (result)
          return each(index, std::move(result));
        mesh->explain(
            rank, all->addresses[callee], result.error(),
            [each, index = index](error why) { each(index, unexpected{std::move(why)}); });
      });
}

/// The answers to one message, on the loop. Ranks may wait for each other, as in a collective, so
/// once one of them is dead or frozen the rest have only so long to answer.
struct open_answers : std::enable_shared_from_this<open_answers> {
  open_answers(std::shared_ptr<mesh_directory> of, std::span<const int64_t> asked, std::string name,
               each_result handler)
      : mesh(std::move(of)),
        actor(std::move(name)),
        ranks(asked.begin(), asked.end()),
        each(std::move(handler)),
        is_given(asked.size()) {}

  void take(size_t index, expected<json> said) {
    if (is_given[index])
      return;
    is_given[index] = true;
    if (!said && !deadline && ranks.size() > 1 &&
        (said.error().is_peer_gone || mesh->state(ranks[index]).phase != rank_phase::running))
      deadline.emplace(mesh->calls->loop(), mesh->frozen_after,
                       [weak = weak_from_this(), loss = said.error()] {
                         if (auto self = weak.lock())
                           self->give_up(loss);
                       });
    each(index, mesh->with_failed_broadcast(actor, ranks[index], std::move(said)));
  }

  void give_up(const error& loss) {
    for (size_t i = 0; i < ranks.size(); ++i) {
      auto failure = loss;
      failure.is_peer_gone = false;
      failure.cause += fmt::format(" ({} had not answered {:g} s later, and may be waiting for it)",
                                   rank_name(mesh->record.shape, ranks[i]),
                                   std::chrono::duration<double>{mesh->frozen_after}.count());
      take(i, unexpected{failure});
    }
    each = {}; // It may hold the arguments' memory, and the ranks may never answer.
  }

  std::shared_ptr<mesh_directory> mesh;
  std::string actor;
  dims ranks;
  each_result each;
  std::vector<bool> is_given;
  std::optional<timer> deadline;
};

/// For messages whose results somebody reads.
void send(const std::shared_ptr<mesh_directory>& mesh, std::span<const int64_t> ranks,
          const std::string& actor, calls::encoded_call encoded, each_result each) {
  auto answers = std::make_shared<open_answers>(mesh, ranks, actor, std::move(each));
  send_encoded(mesh, ranks, actor, std::move(encoded),
               std::bind_front(&open_answers::take, answers));
}

int64_t least_loaded(mesh_directory& mesh, const dims& ranks, const std::string& actor) {
  auto& loads = mesh.loads[actor];
  // An old report must not keep a rank from ever being asked again.
  auto recent = clock::now() - std::chrono::seconds{1};
  auto cost = [&](int64_t rank) {
    const auto& one = loads[rank];
    return std::tuple{!mesh.address_of(rank),
                      one.open + (one.reported > recent ? one.of_others : 0), one.last_turn};
  };
  auto best = *std::min_element(ranks.begin(), ranks.end(),
                                [&](auto a, auto b) { return cost(a) < cost(b); });
  loads[best].last_turn = ++mesh.turns;
  return best;
}

/// Encodes the call on the caller's thread, and runs `work(encoded, result)` on the loop.
template <class T, class Work>
future<T> post(const actor_mesh& to, const std::string& endpoint, const json& arguments,
               Work work) {
  auto encoded = rpc_endpoint::encode_call(to.name(), endpoint, arguments);
  if (!encoded)
    return failed_future<T>(encoded.error());
  encoded->attached_bytes = attachment_bytes(arguments);
  promise<T> result;
  mesh_access::directory(to)->calls->loop().post([to, result, work = std::move(work),
                                                  encoded = std::move(*encoded)]() mutable {
    mesh_access::directory(to)->in_turn(
        to.processes(), [result, work = std::move(work), encoded = std::move(encoded)]() mutable {
          work(std::move(encoded), result);
        });
  });
  return result.get_future();
}

each_result into(const promise<json>& result) {
  return [result](size_t, expected<json> said) { result.set(std::move(said)); };
}

} // namespace

proc_mesh actor_mesh::procs() const {
  return mesh_access::make<proc_mesh>(directory_, *view_);
}

future<call_results> actor_mesh::call(const std::string& endpoint, const json& arguments) const {
  return post<call_results>(
      *this, endpoint, arguments, [*this](calls::encoded_call encoded, const auto& result) {
        send(directory_, processes(), actor_, std::move(encoded), collect(size(), result));
      });
}

future<json> actor_mesh::call_one(const std::string& endpoint, const json& arguments) const {
  if (size() != 1)
    return failed_future<json>(
        make_failure(errc::invalid_argument,
                     "call_one needs one rank, and {} has {}; slice it, or use call or choose",
                     to_string(shape()), size()));
  return post<json>(*this, endpoint, arguments,
                    [*this](calls::encoded_call encoded, const auto& result) {
                      send(directory_, processes(), actor_, std::move(encoded), into(result));
                    });
}

future<json> actor_mesh::choose(const std::string& endpoint, const json& arguments) const {
  return post<json>(*this, endpoint, arguments,
                    [*this](calls::encoded_call encoded, const auto& result) {
                      auto rank = least_loaded(*directory_, processes(), actor_);
                      send(directory_, {&rank, 1}, actor_, std::move(encoded), into(result));
                    });
}

future<void> actor_mesh::broadcast(const std::string& endpoint, const json& arguments,
                                   const std::shared_ptr<void>& kept) const {
  return post<void>(
      *this, endpoint, arguments,
      [*this, endpoint, kept](calls::encoded_call encoded, const auto& result) {
        for (auto rank : processes())
          ++directory_->open_broadcasts[rank];
        auto is_queued = std::make_shared<bool>(false);
        send_encoded(directory_, processes(), actor_, std::move(encoded),
                     [*this, result, kept, is_queued, what = actor_ + "." + endpoint](
                         size_t index, const expected<json>& said) {
                       --directory_->open_broadcasts[processes()[index]];
                       if (said || said.error().code == errc::cancelled)
                         return;
                       if (!*is_queued && !result.get_future().done())
                         return result.set(unexpected{said.error()});
                       auto failure = said.error();
                       failure.cause =
                           fmt::format("a broadcast of {} failed: {}", what, failure.cause);
                       if (*is_queued)
                         directory_->note_failed_broadcast(actor_, processes()[index], failure);
                       else // The future has failed already, for another rank.
                         directory_->log->warn(to_string(failure));
                     });
        *is_queued = true;
        result.set({});
      });
}

future<void> actor_mesh::stream(const std::string& endpoint, const json& arguments,
                                result_handler each) const {
  return post<void>(
      *this, endpoint, arguments,
      [*this, each = std::move(each)](calls::encoded_call encoded, const auto& result) {
        send(directory_, processes(), actor_, std::move(encoded),
             [each, result, missing = std::make_shared<int64_t>(size())](
                 size_t rank, const expected<json>& said) {
               each(static_cast<int64_t>(rank), said);
               if (--*missing == 0)
                 result.set({});
             });
      });
}

future<void> actor_mesh::stop() const {
  return mesh_access::services(*this)
      .call("stop_actor", {{"name", actor_}})
      .then([*this](const call_results& all) {
        directory_->forget_failed_broadcasts(actor_, processes());
        return all.check();
      });
}

} // namespace shardwire
