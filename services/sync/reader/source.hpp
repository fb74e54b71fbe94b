#pragma once

#include <list>
#include <unordered_map>

#include "shardwire/services/host/service_client.hpp"
#include "shardwire/services/messages.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/services/sync/reader/clock_offset.hpp"
#include "shardwire/services/sync/reader/restart_rule.hpp"

namespace shardwire::sync {

class lease;

/// Lets sources with equal names share one list of them.
class name_lists {
public:
  expected<std::shared_ptr<const catalog::name_list>> decode(const std::string& bytes);

private:
  std::unordered_map<std::string, std::weak_ptr<const catalog::name_list>> known_;
};

/// One publisher or relay as a reader knows it, and the connection to it. It lives in the reader's
/// actor.
class source : public std::enable_shared_from_this<source> {
public:
  /// What a source has said about itself. It stays known after the connection is lost.
  struct profile {
    uint64_t id = 0;
    uint64_t catalog_id = 0;
    std::shared_ptr<const catalog> contents;
    duration lease_term{};
    int64_t slot_bytes = 0;
    bool mappable = false;
    locality where;
    run_id run;
    bool is_in_files = false;
    bool has_deltas = false;
  };

  /// `changed` runs when `reach` has something new to say.
  source(service_actor& self, name_lists& names, publisher_handle target, task changed)
      : self_(self), names_(names), handle_(std::move(target)), changed_(std::move(changed)) {}
  source(const source&) = delete;
  ~source() { introducing_.cancel(); }

  const publisher_handle& handle() const { return handle_; }
  const profile& about() const { return about_; }

  /// Dials, asks and locates as needed. Gives false until that is done, or why it failed.
  expected<bool> reach();
  bool is_ready() const { return state_ == state::ready; }

  /// It must be ready.
  future<int64_t> latest_version() { return client_->request(ask_latest{}); }

  /// Whether it has left a request, or the dialling, without any answer so far.
  bool is_silent() const;

  /// Whether a group's ranks have been waiting for its answer for so long that it seems frozen.
  bool neglects_group() const;

  /// `granted` is its grant of that version, if it has made one.
  version_report report_on(int64_t version, const grant* granted) const;

  /// When it last said which versions it had published, at the latest, and when it was made.
  moment described() const { return described_; }
  moment born() const { return clock_.earliest(life_.born); }

  /// Makes the next `reach` try again after a failure, or ask again.
  void retry();
  void mark_outdated();

  using handle_map = std::unordered_map<uint32_t, shardwire::handle>;

  /// The handles that it has given for that memory, by buffer. Those of the last few are kept.
  std::shared_ptr<handle_map> handles_of(uint64_t memory_id);

  /// Whether this process can map its GPU memory, as far as is known.
  bool may_map_gpu_memory() const;
  void note_unmappable_gpu_memory() { has_unmappable_gpu_memory_ = true; }

  /// The error with this source as its peer.
  error blame(error failure) const;

private:
  friend class lease;

  enum class state : uint8_t { idle, reaching, ready, failed };

  future<void> introduce();
  expected<void> learn(moment asked, const description& said);
  void learn(moment asked, const source_history& said);

  template <class News>
  void pass_on(const caf::message& message);

  void lose(error& reason);
  void give_up(const error& reason);

  service_actor& self_;
  name_lists& names_;
  publisher_handle handle_;
  task changed_;
  state state_ = state::idle;
  std::optional<service_client> client_;
  future<void> introducing_ = future<void>::of({});
  error failure_;
  profile about_;
  bool has_unmappable_gpu_memory_ = false;
  source_history life_;
  std::list<std::pair<uint64_t, std::shared_ptr<handle_map>>> handles_; ///< The last used is first.
  clock_offset clock_;
  moment described_;
  std::optional<moment> group_asked_;           ///< Until it next says anything.
  std::unordered_map<uint64_t, lease*> leases_; ///< By ticket.
};

} // namespace shardwire::sync
