#pragma once

#include <deque>
#include <unordered_map>

#include "shardwire/services/sync/reader/clock_offset.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/services/sync/reader/restart_rule.hpp"

namespace shardwire::sync {

class source;

/// One request to a source and what has come of it. A lease ends with its ticket.
class ticket {
public:
  explicit ticket(std::shared_ptr<source> to);
  ticket(const ticket&) = delete;
  ticket& operator=(const ticket&) = delete;
  ~ticket();

  source& to() const { return *to_; }

  /// Sends a message about this ticket, unless it has ended.
  template <class Message>
  void send(Message message) {
    message.ticket = id_;
    transmit(request{std::move(message)});
  }

  /// Renews the lease when that is due, unless the reader has been stuck since `progress`.
  void keep(moment progress, duration longest_pause = duration::max());

  /// Releases the lease, and fails the ticket.
  void give_up(const error& reason);

  std::optional<int64_t> parked_after;
  std::optional<grant> granted;
  std::optional<std::vector<std::string>> encoded_handles;
  std::deque<packed> packed_slots;
  std::optional<joined> introduction;
  std::optional<digests> digested;
  std::optional<group_state> group_news;
  bool is_confirmed = false;
  bool is_part_confirmed = false;
  std::optional<error> failure;
  moment last_heard = now();

private:
  friend class source;

  void transmit(const request& message);

  std::shared_ptr<source> to_;
  uint64_t id_;
  bool is_lease_ = false;
  bool needs_release_ = false;
  moment opened_ = now();
  moment renewed_ = now();
};

/// Lets sources with equal names share one list of them.
class name_lists {
public:
  expected<std::shared_ptr<const catalog::name_list>> decode(const std::string& bytes);

private:
  std::unordered_map<std::string, std::weak_ptr<const catalog::name_list>> known_;
};

/// A reader's line to one source.
class source final : public line_listener {
public:
  /// What a source has said about itself. It stays known after the line is lost.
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
  };

  source(mailbox& box, name_lists& names, publisher_handle target)
      : box_(box), names_(names), handle_(std::move(target)) {}
  source(const source&) = delete;
  ~source() override { box_.hang_up(line_); }

  const publisher_handle& handle() const { return handle_; }
  const profile& about() const { return about_; }

  /// Dials, asks and locates as needed. Gives false until that is done, or why it failed.
  expected<bool> reach();
  bool is_ready() const { return state_ == state::ready; }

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

  /// The error with this source as its peer.
  error blame(error failure) const;

  void receive(line_id line, std::string_view bytes) override;
  void lose(line_id line, const error& reason) override;

private:
  friend class ticket;

  enum class state : uint8_t { idle, asking, locating, ready, failed };

  expected<void> learn(const description& said);
  void learn(moment asked, const source_history& said);
  void give_up(const error& reason);

  mailbox& box_;
  name_lists& names_;
  publisher_handle handle_;
  state state_ = state::idle;
  line_id line_ = 0;
  std::optional<future<locality>> locating_;
  error failure_;
  profile about_;
  source_history life_;
  clock_offset clock_;
  moment asked_;
  moment described_;
  std::optional<moment> group_asked_; ///< Until it next says anything.
  std::unordered_map<uint64_t, ticket*> tickets_;
};

} // namespace shardwire::sync
