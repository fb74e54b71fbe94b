#pragma once

// The cast of the weight sync tests: ranks of a trainer and of a generator, and their one model.

#include <set>

#include "services/sync/start_node.hpp"
#include "support/expect.hpp"

namespace shardwire::test {

using namespace std::chrono_literals;

inline constexpr auto zero_copy = publish_mode::zero_copy;
inline constexpr auto snapshot = publish_mode::snapshot;

/// Three square F32 matrices and an I64 counter. Trainers shard the matrices by rows. Generators
/// shard "rows" by rows, "columns" by columns, and "cast" by rows as F64.
struct part {
  int64_t rank = 0;
  int64_t ranks = 1;
  int64_t side = 64;
  bool shareable = false;
};

void fill(const view& tensor, int64_t value);

/// Adds 1 to one element of a dense tensor, a third of the way in.
void change_one_element(const view& tensor);

/// Every different value in dense tensors.
std::set<int64_t> values_in(const weights& tensors);

int64_t bytes_in(const weights& tensors);

struct trainer {
  trainer(node_ptr host, publish_mode mode, const part& own = {}, publisher_options options = {});

  /// Retracts, rewrites every tensor with the value or else the version, and publishes.
  void step(int64_t version, std::optional<int64_t> value = {}) const;

  publisher_status status() const { return must(out.status().get()); }

  node_ptr node;
  weights tensors;
  publisher out;
};

struct generator {
  generator(node_ptr host, std::vector<publisher_handle> sources, const part& own = {},
            subscriber_options options = {});

  /// Whether the pull gave that version, and filled everything with the value or else the version.
  ::testing::AssertionResult gets(const future<int64_t>& pull, int64_t version,
                                  std::optional<int64_t> value = {}) const;

  node_ptr node;
  weights tensors;
  subscriber in;
};

} // namespace shardwire::test
