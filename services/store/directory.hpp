#pragma once

#include <list>

#include "shardwire/services/store/replicas.hpp"

namespace shardwire::storage {

/// The keys whose home a volume is. A value changes by swapping one record, so no reader sees
/// parts of two. It lives in the volume's actor.
class directory {
public:
  directory(service_actor& self, volume_clients& volumes, uint64_t volume);

  future<storage_map> handle(client_id client, begin_put asked);
  future<bool> handle(client_id, commit_put asked);
  expected<record> handle(client_id client, const look_up& asked);
  void handle(client_id, let_go asked);
  expected<void> handle(client_id, withdraw asked);
  expected<bool> handle(client_id, const erase_key& asked);
  expected<bool> handle(client_id, const has_key& asked) const;
  expected<key_list> handle(client_id, const list_keys& asked) const;
  void forget(client_id client);

  int64_t keys() const { return std::ssize(values_); }

private:
  struct value {
    record described;
    blob_list blobs;
    std::string run;
    moment appeared;
  };

  expected<void> check_version(const begin_put& asked, moment run_began) const;
  void hear_of_exits();

  /// For a value whose writers are all in: checks that their shards fit, and that replicas agree.
  future<void> check_shares(const draft& shares);

  void publish(draft shares);
  bool remove(const std::string& key);

  volume_clients& volumes_;
  uploads uploads_;
  drafts drafts_;
  exit_watch exits_;
  std::map<std::string, std::shared_ptr<const value>> values_;
  std::unordered_map<uint64_t, std::pair<client_id, std::shared_ptr<const value>>> readers_;
};

} // namespace shardwire::storage
