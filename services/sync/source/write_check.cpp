#include "shardwire/services/sync/source/write_check.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_digest.hpp"

namespace shardwire::sync {
namespace {

/// `buffers` says which buffer each value is of. Empty, it stands for all of them.
template <class T>
expected<void> check_unwritten(const std::vector<T>& before, const std::vector<T>& after,
                               const weight_catalog& tensors, int64_t version,
                               const std::vector<uint32_t>& buffers = {}) {
  if (before == after)
    return {};
  buffer_mask written(tensors.buffers.size());
  for (size_t i = 0; i < before.size(); ++i)
    written[buffers.empty() ? i : buffers[i]] = before[i] != after[i];
  return unexpected{mismatch_of(
      names_of_buffers(tensors.contents, written),
      fmt::format("the trainer wrote to it while version {} was published; call retract before "
                  "changing the tensors, or publish snapshots",
                  version))};
}

int64_t count_of(const std::shared_ptr<const uint32_t>& counter) {
  return counter ? int64_t{__atomic_load_n(counter.get(), __ATOMIC_ACQUIRE)} : -1;
}

} // namespace

std::vector<int64_t> read_write_counts(const weight_catalog& tensors) {
  std::vector<int64_t> counts;
  counts.reserve(tensors.write_counters.size());
  for (const auto& counter : tensors.write_counters)
    counts.push_back(count_of(counter));
  return counts;
}

write_check::sample_plan write_check::plan_samples(const std::vector<view>& views) {
  // A sample costs a miss in the cache and in the TLB, and so about as much as copying 8 KiB.
  constexpr int64_t bytes_per_sample = 4 << 20;
  constexpr int64_t least_samples = 3; // Both ends, and one place between them.
  // These take less time than a message does, and cover a tiny model whole.
  constexpr int64_t shared_samples = 128;
  auto parts = std::make_shared<std::vector<digest_part>>();
  parts->reserve(views.size());
  for (const auto& one : views) {
    const auto& shape = one.geometry.shape;
    parts->push_back(digest_part::of(one, shape, dims(shape.size())));
    parts->back().samples = least_samples + one.geometry.bytes() / bytes_per_sample +
                            shared_samples / std::ssize(views);
  }
  return parts;
}

write_check::write_check(engine& transfers, std::shared_ptr<const weight_catalog> tensors,
                         sample_plan samples, int64_t version)
    : transfers_(&transfers),
      tensors_(std::move(tensors)),
      samples_(std::move(samples)),
      version_(version),
      counts_(read_write_counts(*tensors_)),
      recorded_(take_sample()) {}

digest_future write_check::take_sample() const {
  return digest_in_background(*transfers_, samples_, version_);
}

future<void> write_check::check() const {
  // The counters come first, since a write may also have freed the memory.
  if (auto same = check_unwritten(counts_, read_write_counts(*tensors_), *tensors_, version_);
      !same)
    return future<void>::of(same);
  return take_sample().then(
      [before = recorded_, tensors = tensors_, version = version_](const auto& after) {
        return check_unwritten(*before.get(), after, *tensors, version);
      });
}

future<void> write_check::check_some(std::vector<uint32_t> buffers) {
  // An optimizer step that one tensor's small sample misses will still show in some of these.
  constexpr size_t others = 32;
  for (size_t i = 0; i < counts_.size(); i += counts_.size() / others + 1)
    buffers.push_back(i);
  std::ranges::sort(buffers);
  buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
  if (!recorded_values_)
    recorded_values_ = *recorded_.get();
  std::vector<int64_t> counts_before;
  std::vector<int64_t> counts_now;
  std::vector<digest> before;
  auto parts = std::make_shared<std::vector<digest_part>>();
  for (auto one : buffers) {
    counts_before.push_back(counts_[one]);
    counts_now.push_back(count_of(tensors_->write_counters[one]));
    before.push_back((*recorded_values_)[one]);
    parts->push_back((*samples_)[one]);
  }
  if (auto same = check_unwritten(counts_before, counts_now, *tensors_, version_, buffers); !same)
    return future<void>::of(same);
  return digest_in_background(*transfers_, parts, version_)
      .then([before, buffers, tensors = tensors_, version = version_](const auto& after) {
        return check_unwritten(before, after, *tensors, version, buffers);
      });
}

} // namespace shardwire::sync
