#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shardwire/transport/buffers/handle.hpp"

namespace shardwire {

enum class direction : uint8_t { read, write };

/// A peer's tensor, and local memory of the same shape and dtype.
struct transfer_item {
  handle remote;
  view local;
};

/// Reads or writes, checked and reduced once so that they can be posted often. It keeps the local
/// memory alive and, once posted, registered.
class batch {
public:
  struct content;

  static expected<batch> prepare(direction way, std::span<const transfer_item> items);

  int64_t bytes() const;

private:
  friend class engine;

  explicit batch(std::shared_ptr<content> prepared) : content_(std::move(prepared)) {}

  std::shared_ptr<content> content_;
};

} // namespace shardwire
