#pragma once

#include "shardwire/services/store/contents.hpp"
#include "shardwire/services/store/drafts.hpp"

namespace shardwire::storage {

/// Proves that writers agree on every element that more than one of them has put. The volumes that
/// keep those elements digest them, so a value with no replicas costs nothing.
class replica_check {
public:
  /// A question for the volume that keeps one blob.
  struct question {
    place where;
    digest_boxes asked;
    std::vector<digest> answer;
  };

  /// `index` is of the draft's shares, in their order, and has passed `check_complete`.
  static expected<replica_check> plan(const value_index& index, const draft& shares);

  /// Once every question has its answer.
  expected<void> verdict() const;

  std::vector<question> questions;

private:
  class planner;

  /// Where in the answers a digest will be.
  struct probe {
    size_t question = 0;
    size_t box = 0;
  };

  struct comparison {
    std::string tensor;
    box region;
    probe first;
    std::variant<probe, digest> second;
  };

  digest found(const probe& one) const { return questions[one.question].answer.at(one.box); }

  std::vector<comparison> comparisons_;
};

/// Refuses a name of `put_request::agreed` to which two writers gave different texts.
expected<void> check_agreement(const draft& shares);

} // namespace shardwire::storage
