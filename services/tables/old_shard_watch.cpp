#include "shardwire/services/tables/old_shard_watch.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"

namespace shardwire::tables {

future<digest> loan::digest_now() const {
  const auto& shape = memory_->geometry.shape;
  auto part = digest_part::of(*memory_, shape, dims(shape.size()));
  // On this thread where it can be, since `shards` and a view's end may come on any.
  return memory_->device.kind == device_kind::cpu ? future<digest>::of(digest_of(part))
                                                  : in_background_(part);
}

void loan::end() {
  std::lock_guard lock{mutex_};
  if (expected_)
    last_ = digest_now();
  memory_.reset();
}

expected<void> old_shard_watch::add(const std::string& table, const box& region,
                                    const std::shared_ptr<loan>& tensor) {
  std::scoped_lock lock{mutex_, tensor->mutex_};
  if (!tensor->memory_)
    return {};
  tensor->in_background_ = wire_.digest_of;
  SHARDWIRE_TRY(first, tensor->digest_now().get());
  tensor->expected_ = first;
  leaving_.push_back({table, region, tensor});
  return {};
}

void old_shard_watch::conclude(bool have_left) {
  std::lock_guard lock{mutex_};
  for (auto& one : std::exchange(leaving_, {})) {
    if (have_left) {
      left_.push_back(std::move(one));
      continue;
    }
    std::lock_guard own{one.tensor->mutex_};
    one.tensor->expected_.reset();
  }
}

expected<void> old_shard_watch::check() {
  std::lock_guard lock{mutex_};
  std::optional<error> lost;
  std::erase_if(left_, [&](const entry& one) {
    std::lock_guard own{one.tensor->mutex_};
    bool has_ended = one.tensor->last_.has_value();
    auto pending = has_ended ? *one.tensor->last_ : one.tensor->digest_now();
    auto found = pending.get();
    if (!found) // A thread that may not wait leaves it to the next check.
      return has_ended && pending.done();
    if (std::exchange(one.tensor->expected_, *found) == *found)
      return has_ended;
    if (!lost)
      lost = fail_tensor(errc::mismatch, one.table,
                         "this rank's old shard {} was written to after it had moved, and that "
                         "update is lost; take the shards again after each reshard, as in the "
                         "rebuild hook, and give the new ones to the model and its optimizer",
                         to_string(one.region))
                 .value();
    if (std::ranges::count(lost->tensors, one.table) == 0)
      lost->tensors.push_back(one.table);
    return has_ended;
  });
  return lost ? unexpected{*lost} : expected<void>{};
}

} // namespace shardwire::tables
