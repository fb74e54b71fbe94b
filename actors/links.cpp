#include "shardwire/actors/links.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/network/multiplexer.hpp>
#include <caf/io/scribe.hpp>

#include "shardwire/actors/await.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/forks.hpp"

namespace shardwire {
namespace {

const std::string link_purpose = "link";
constexpr char use_this_socket = 'U';
constexpr char duplicate_socket = 'D';
/// CAF files a published actor under a port. No real listener has this one.
constexpr uint16_t directory_port = 0;

using hello_handler = std::function<void(uint64_t peer, uint64_t id, caf::strong_actor_ptr)>;

/// The one actor that a link starts with. It knows the others by name.
caf::behavior directory_actor(caf::event_based_actor*, const hello_handler& hello) {
  auto actors = std::make_shared<std::map<std::string, caf::actor>>();
  return {
      [actors](caf::put_atom, const std::string& name, const caf::actor& actor) {
        (*actors)[name] = actor;
      },
      [actors](caf::delete_atom, const std::string& name, const caf::actor_addr& ended) {
        if (auto found = actors->find(name); found != actors->end() && found->second == ended)
          actors->erase(found);
      },
      [actors](caf::get_atom, const std::string& name) -> caf::result<caf::actor> {
        if (auto found = actors->find(name); found != actors->end())
          return found->second;
        return to_caf(make_failure(
            errc::not_found, "no actor there is named '{}'; call name_actor there first", name));
      },
      [hello](caf::connect_atom, uint64_t peer, uint64_t id, const caf::actor& directory) {
        hello(peer, id, caf::actor_cast<caf::strong_actor_ptr>(directory));
      },
  };
}

error link_lost() {
  return {errc::peer_lost, "the link was lost; check that the process is still running"};
}

} // namespace

template <class F>
auto links::on_loop(const F& step) {
  return [weak = weak_from_this(), loop = loop_, step](const auto&... values) {
    loop->post([weak, step, values...] {
      if (auto self = weak.lock(); self && !self->closed_)
        step(values...);
    });
  };
}

void links::open() {
  basp_ = system_.middleman().named_broker<caf::io::basp_broker>(compat::basp_name);
  directory_ = system_.spawn<caf::hidden>(
      directory_actor,
      hello_handler{on_loop([this](uint64_t peer, uint64_t id, const auto& directory) {
        establish(peer, id, directory);
      })});
  loop_->run_and_wait([this] {
    door_.serve(link_purpose, [this](connection proved) { arbitrate(std::move(proved), nullptr); });
  });
}

void links::close() {
  loop_->run_and_wait([this] {
    closed_ = true;
    error reason{errc::cancelled, "the runtime has ended"};
    door_.serve(link_purpose, {});
    undecided_.clear();
    for (const auto& wanted : std::exchange(searches_, {})) {
      wanted->deadline = {};
      wanted->retry = {};
      wanted->result.set(unexpected{reason});
    }
    // The sockets stay open, so that messages already sent arrive. Each peer ends its link when
    // it sees the directory go.
    for (auto& [peer, one] : links_)
      one.socket.reset();
    while (!links_.empty())
      drop(links_.begin()->first, links_.begin()->second.id, reason);
  });
  stop_actor(directory_).wait_for(timeout_);
}

void links::name_actor(const std::string& name, const caf::actor& actor) {
  tell(directory_, caf::put_atom_v, name, actor);
  actor->attach_functor([directory = directory_.address(), name, ended = actor.address()] {
    tell(caf::actor_cast<caf::actor>(directory), caf::delete_atom_v, name, ended);
  });
}

future<caf::actor> links::find_actor(const peer_id& peer, const std::string& name) {
  promise<caf::actor> result;
  on_loop([this, peer, name, result] {
    auto entry =
        searches_.insert(searches_.end(), std::make_shared<search>(search{peer, name, result}));
    auto late = detail::timed_out(2 * timeout_);
    late.peer = to_string(peer);
    (*entry)->deadline =
        timer{*loop_, 2 * timeout_, [result, late] { result.set(unexpected{late}); }};
    result.get_future().on_done(on_loop([this, entry](const auto&) {
      (*entry)->deadline = {};
      (*entry)->retry = {};
      searches_.erase(entry);
    }));
    pursue(*entry);
  })();
  return result.get_future();
}

void links::pursue(const search_ptr& wanted) {
  if (wanted->result.get_future().done())
    return;
  if (auto peer = wanted->peer.incarnation;
      links_.contains(peer) || peer == door_.self().incarnation)
    return look_up(peer, wanted);
  door_.dial(wanted->peer, link_purpose,
             [weak = weak_from_this(), wanted](expected<connection> dialled) {
               auto self = weak.lock();
               if (!self || self->closed_)
                 return;
               if (dialled)
                 self->arbitrate(std::move(*dialled), wanted);
               else if (dialled.error().code == errc::unavailable)
                 self->pursue_later(wanted); // Its runtime is still starting, or is ending.
               else
                 wanted->result.set(unexpected{dialled.error()});
             });
}

void links::pursue_later(const search_ptr& wanted) {
  if (!wanted->result.get_future().done())
    wanted->retry =
        timer{*loop_, std::chrono::milliseconds{20}, [this, wanted] { pursue(wanted); }};
}

void links::arbitrate(connection proved, const search_ptr& wanted) {
  auto peer = proved.peer;
  if (wanted)
    wanted->peer.incarnation = peer;
  if (peer < door_.self().incarnation)
    return await_verdict(std::move(proved), wanted);
  if (peer > door_.self().incarnation) {
    char verdict = links_.contains(peer) ? duplicate_socket : use_this_socket;
    if (::send(proved.socket.get(), &verdict, 1, MSG_NOSIGNAL) == 1 && verdict == use_this_socket)
      hand_to_caf(std::move(proved));
  }
  if (wanted)
    pursue(wanted);
}

void links::await_verdict(connection proved, const search_ptr& wanted) {
  auto entry = undecided_.emplace(undecided_.end());
  entry->first = watched_fd{*loop_, std::move(proved.socket)};
  auto decide = [this, entry, wanted, peer = proved.peer, id = proved.id] {
    auto socket = entry->first.release();
    undecided_.erase(entry);
    char verdict = 0;
    if (::recv(socket.get(), &verdict, 1, 0) == 1 && verdict == use_this_socket) {
      if (auto old = links_.find(peer); old != links_.end()) // The peer has seen its end already.
        drop(peer, old->second.id, link_lost());
      hand_to_caf({std::move(socket), peer, id});
    }
    if (wanted)
      links_.contains(peer) ? pursue(wanted) : pursue_later(wanted);
  };
  entry->first.when_readable(decide);
  entry->second = timer{*loop_, timeout_, decide};
}

void links::hand_to_caf(connection proved) {
  auto peer = proved.peer;
  auto id = proved.id;
  auto& made = links_[peer];
  made.id = id;
  made.socket = closed_in_forks(unique_fd{::fcntl(proved.socket.get(), F_DUPFD_CLOEXEC, 0)});
  made.handshake_deadline =
      timer{*loop_, timeout_, [this, peer, id] { drop(peer, id, detail::timed_out(timeout_)); }};
  auto scribe = system_.middleman().backend().new_scribe(proved.socket.release());
  if (peer < door_.self().incarnation)
    return tell(basp_, caf::publish_atom_v, scribe, directory_port,
                caf::actor_cast<caf::strong_actor_ptr>(directory_), std::set<std::string>{});
  detail::ask(basp_, caf::make_message(caf::connect_atom_v, scribe, directory_port))
      .on_done(on_loop([this, peer, id](const expected<caf::message>& reply) {
        using answer = caf::strong_actor_ptr;
        if (!reply || !reply->match_elements<caf::node_id, answer, std::set<std::string>>() ||
            !reply->get_as<answer>(1))
          return drop(
              peer, id,
              {errc::peer_lost, "CAF's handshake failed; run one CAF version on both sides"});
        const auto& directory = reply->get_as<answer>(1);
        tell(caf::actor_cast<caf::actor>(directory), caf::connect_atom_v, door_.self().incarnation,
             id, directory_);
        establish(peer, id, directory);
      }));
}

void links::establish(uint64_t peer, uint64_t id, const caf::strong_actor_ptr& directory) {
  auto found = links_.find(peer);
  if (found == links_.end() || found->second.id != id || !directory)
    return;
  found->second.handshake_deadline = {};
  found->second.directory = stand_in::make(system_, directory, {});
  directory->get()->attach_functor(
      [lost = on_loop([this, peer, id] { drop(peer, id, link_lost()); })] { lost(); });
  for (const auto& wanted : std::exchange(found->second.waiting, {}))
    look_up(peer, wanted);
}

void links::look_up(uint64_t peer, const search_ptr& wanted) {
  auto directory = directory_;
  if (peer != door_.self().incarnation) {
    auto& known = links_.at(peer);
    if (!known.directory)
      return known.waiting.push_back(wanted);
    directory = known.directory->face();
    if (!directory) // It has just been lost, and dialling again will tell why.
      return pursue_later(wanted);
  }
  ask<caf::actor>(directory, caf::get_atom_v, wanted->name)
      .on_done(on_loop([this, peer, wanted](expected<caf::actor> found) {
        if (found && peer != door_.self().incarnation) {
          auto known = links_.find(peer);
          if (known == links_.end())
            return pursue_later(wanted);
          auto& actors = known->second.actors;
          std::erase_if(actors, [](const auto& entry) { return !entry.second->face(); });
          auto& face = actors[found->id()];
          if (!face)
            face = stand_in::make(system_, caf::actor_cast<caf::strong_actor_ptr>(*found),
                                  to_string(wanted->peer));
          found = face->face();
          if (!*found)
            return pursue_later(wanted);
        }
        if (!found)
          found.error().peer = to_string(wanted->peer);
        wanted->result.set(std::move(found));
      }));
}

void links::drop(uint64_t peer, uint64_t id, const error& reason) {
  auto found = links_.find(peer);
  if (found == links_.end() || found->second.id != id)
    return;
  auto ended = std::move(links_.extract(found).mapped());
  ::shutdown(ended.socket.get(), SHUT_RDWR);
  if (ended.directory)
    ended.directory->fail(reason);
  for (const auto& [actor, face] : ended.actors)
    face->fail(reason);
  for (const auto& wanted : ended.waiting)
    wanted->result.set(unexpected{error{reason.code, reason.cause, to_string(wanted->peer)}});
}

} // namespace shardwire
