#pragma once

#include <unordered_map>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/services/sync/digests.hpp"

namespace shardwire::sync {

/// Answers readers' requests for digests of one version, in a source's actor. It remembers full
/// digests, so that replicas which ask for the same boxes cost one pass over them.
class digest_server {
public:
  /// `write_counts` has an element for each buffer, or none.
  digest_server(engine& transfers, std::shared_ptr<const catalog> contents, buffer_set_ptr memory,
                std::vector<int64_t> write_counts, int64_t version)
      : transfers_(transfers),
        contents_(std::move(contents)),
        memory_(std::move(memory)),
        write_counts_(std::move(write_counts)),
        version_(version) {}

  future<digests> answer(ask_digests asked);

  /// Refuses items that are not boxes of the version's memory.
  expected<void> check(const std::vector<digest_form>& forms,
                       const std::vector<digest_item>& items) const;

private:
  digest_future compute(const ask_digests& asked, std::span<const digest_item> items) const;
  digest_future remember(const ask_digests& asked);

  engine& transfers_;
  std::shared_ptr<const catalog> contents_;
  buffer_set_ptr memory_;
  std::vector<int64_t> write_counts_;
  int64_t version_;
  turn_queue remembering_;
  std::map<std::string, uint32_t> form_numbers_;
  std::unordered_map<uint64_t, digest> remembered_; ///< By entry and form number.
};

} // namespace shardwire::sync
