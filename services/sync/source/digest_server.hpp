#pragma once

#include <list>
#include <unordered_map>

#include "shardwire/services/sync/digests.hpp"

namespace shardwire::sync {

/// Answers readers' requests for digests of one version. It remembers full digests, so that
/// replicas which ask for the same boxes cost one pass over them.
class digest_server {
public:
  /// `write_counts` has an element for each buffer, or none.
  digest_server(mailbox& box, std::shared_ptr<const catalog> contents, buffer_set_ptr memory,
                std::vector<int64_t> write_counts, int64_t version)
      : box_(box),
        contents_(std::move(contents)),
        memory_(std::move(memory)),
        write_counts_(std::move(write_counts)),
        version_(version) {}

  expected<void> add(ask_digests asked);

  /// Drops a lease's request, or cancels it if it has begun.
  void end(uint64_t ticket);

  /// Gives the answers that are ready, and the leases that cannot be served.
  std::vector<std::variant<digests, ended>> advance();

  /// Whether nothing is reading the memory.
  bool is_quiet() const { return jobs_.empty(); }

private:
  struct job {
    ask_digests asked;
    bool is_shared = false;       ///< Whether it takes remembered digests, and adds to them.
    std::vector<uint64_t> keys;   ///< Of each item, if it is shared.
    std::vector<size_t> computed; ///< The items that `running` is for.
    std::optional<digest_future> running;
  };

  expected<void> check(const ask_digests& asked) const;
  void start(job& next);
  digests finish(const job& done, const std::vector<digest>& values);

  mailbox& box_;
  std::shared_ptr<const catalog> contents_;
  buffer_set_ptr memory_;
  std::vector<int64_t> write_counts_;
  int64_t version_;
  std::list<job> jobs_;
  std::map<std::string, uint32_t> form_numbers_;
  std::unordered_map<uint64_t, digest> remembered_; ///< By entry and form number.
};

} // namespace shardwire::sync
