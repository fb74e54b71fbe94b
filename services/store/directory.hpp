#pragma once

#include <list>

#include "shardwire/services/store/replicas.hpp"

namespace shardwire::storage {

/// The keys whose home a volume is. A value changes by swapping one record, so no reader sees
/// parts of two.
class directory {
public:
  using caller = switchboard::caller;

  directory(mailbox& box, switchboard& lines, uint64_t volume)
      : box_(box), lines_(lines), uploads_(box, lines), drafts_(box), exits_(box, volume) {}

  void handle(const caller& from, begin_put asked);
  void handle(const caller& from, commit_put asked);
  void handle(const caller& from, const look_up& asked);
  void handle(const caller& from, const let_go& asked);
  void handle(const caller& from, const withdraw& asked);
  void handle(const caller& from, const erase_key& asked);
  void handle(const caller& from, const has_key& asked);
  void handle(const caller& from, const list_keys& asked);

  void forget(line_id client);
  void advance();

  int64_t keys() const { return std::ssize(values_); }

private:
  struct value {
    record described;
    blob_list blobs;
    std::string run;
    moment appeared;
  };

  /// A commit whose exit line the volume did not know yet.
  struct early_commit {
    caller from;
    commit_put asked;
    future<void> caught_up;
  };

  /// A value whose writers are all in, and whose replicas are being compared.
  struct candidate {
    caller last_writer;
    draft shares;
    replica_check check;
    size_t unanswered = 0;
  };

  expected<void> check_version(const begin_put& asked, moment run_began) const;
  void hear_of_exits();
  void commit(const caller& from, commit_put asked);
  expected<void> begin_checking(const caller& from, draft shares);
  void hear_digests(uint64_t id, size_t question, expected<std::vector<digest>> answer);
  void publish(draft shares);
  void conclude(const caller& from, const expected<void>& outcome);
  bool remove(const std::string& key);

  mailbox& box_;
  switchboard& lines_;
  uploads uploads_;
  drafts drafts_;
  exit_watch exits_;
  std::list<early_commit> early_commits_;
  std::unordered_map<uint64_t, candidate> candidates_;
  std::map<std::string, std::shared_ptr<const value>> values_;
  std::unordered_map<uint64_t, std::pair<line_id, std::shared_ptr<const value>>> readers_;
};

} // namespace shardwire::storage
