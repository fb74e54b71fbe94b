#pragma once

#include "shardwire/services/store/exit_lines.hpp"
#include "shardwire/services/store/uploads.hpp"

namespace shardwire::storage {

/// The committed puts of one value.
using draft = std::vector<uploads::upload>;

/// A home's shares that wait for other writers'. Only those of one run and version make a value.
class drafts {
public:
  explicit drafts(engine& transfers) : transfers_(transfers) {}

  /// Gives all shares of the value if this was the last, and otherwise none.
  expected<draft> add(uploads::upload done);

  /// Drops the key's drafts of other runs whose writers have all ended.
  void make_room_for(const begin_put& asked);

  /// A job that failed may come back to the same version with other values, so the shares of a
  /// writer wait on only if it has ended well.
  void end_writer(const exit_watch::ending& ending);
  void withdraw(uint64_t client);

  void erase(const std::string& key) { by_key_.erase(key); }
  void erase_up_to(const std::string& key, int64_t version);

  /// For a reader of a key that has no value.
  error explain_absence(const std::string& key) const;

private:
  using version_and_run = std::pair<int64_t, std::string>;

  /// Drops the drafts that no writer has come back to in time.
  void expire();

  moment expiry_of(const draft& shares) const;
  void warn(const std::string& key, const draft& shares, std::string_view what) const;

  /// Lets `change` drop shares, and forgets the drafts that are then empty.
  void revise(const std::function<void(const std::string& key, draft&)>& change);

  engine& transfers_;
  std::map<std::string, std::map<version_and_run, draft>> by_key_;
  timer next_expiry_;
};

} // namespace shardwire::storage
