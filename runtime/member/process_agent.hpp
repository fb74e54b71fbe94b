#pragma once

#include "shardwire/runtime/member/hosted_actor.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"

namespace shardwire {

/// Who a process is in its mesh.
struct rank_identity {
  int64_t rank = 0;
  int64_t generation = 0;
  int device = -1;
};

/// Makes and ends a process's actors, and answers questions about the process. It lives on the
/// loop.
class process_agent final : public mesh_host::component,
                            public std::enable_shared_from_this<process_agent> {
public:
  process_agent(runtime_ref wire, const mesh_host& host, actor_types types, proc_mesh procs,
                rank_identity own);

  /// `earlier` has the orders for the actors of this rank's last life.
  void open(const json& earlier);

  future<void> ended() const { return ended_.get_future(); }

  void begin_closing() override;
  void finish_closing() override;

private:
  struct hosted_object {
    json order;
    hosted_actor actor;
    bool is_made = false; ///< In this life or an earlier one.
  };

  future<json> answer(const std::string& endpoint, const json& arguments);
  future<json> spawn(const json& order);
  future<json> stop_actor(const json& which);
  expected<hosted_actor> make_actor(const json& order);
  expected<json> find_actor(const std::string& name) const;
  future<json> tell_keeper();

  runtime_ref wire_;
  caf::actor_system& system_;
  std::shared_ptr<rpc_endpoint> calls_;
  std::shared_ptr<logger> log_;
  std::shared_ptr<std::atomic<bool>> has_stuck_actors_;
  actor_types types_;
  proc_mesh procs_;
  rank_identity own_;
  std::vector<hosted_object> actors_; ///< Oldest first.
  std::vector<hosted_actor> stopping_;
  promise<void> ended_;
};

} // namespace shardwire
