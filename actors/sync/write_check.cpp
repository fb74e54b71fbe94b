#include "shardwire/actors/sync/write_check.hpp"

#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/background_digest.hpp"

namespace shardwire::sync {
namespace {

template <class T>
expected<void> check_unwritten(const std::vector<T>& before, const std::vector<T>& after,
                               const catalog& contents, int64_t version) {
  if (before == after)
    return {};
  buffer_mask written(before.size());
  for (size_t i = 0; i < written.size(); ++i)
    written[i] = before[i] != after[i];
  return unexpected{mismatch_of(
      names_of_buffers(contents, written),
      fmt::format("the trainer wrote to it while version {} was published; call retract before "
                  "changing the tensors, or publish snapshots",
                  version))};
}

} // namespace

std::vector<int64_t> read_write_counts(const weight_catalog& tensors) {
  std::vector<int64_t> counts;
  counts.reserve(tensors.write_counters.size());
  for (const auto& counter : tensors.write_counters)
    counts.push_back(counter ? int64_t{__atomic_load_n(counter.get(), __ATOMIC_ACQUIRE)} : -1);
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

write_check::write_check(mailbox& box, std::shared_ptr<const weight_catalog> tensors,
                         sample_plan samples, int64_t version)
    : box_(&box),
      tensors_(std::move(tensors)),
      samples_(std::move(samples)),
      version_(version),
      counts_(read_write_counts(*tensors_)),
      recorded_(take_sample()) {}

digest_future write_check::take_sample() const {
  return digest_in_background(box_->transfers(), samples_, version_);
}

future<void> write_check::check() const {
  // The counters come first, since a write may also have freed the memory.
  if (auto same =
          check_unwritten(counts_, read_write_counts(*tensors_), tensors_->contents, version_);
      !same)
    return future<void>::of(same);
  return take_sample().then(
      [before = recorded_, tensors = tensors_, version = version_](const auto& after) {
        return check_unwritten(*before.get(), after, tensors->contents, version);
      });
}

} // namespace shardwire::sync
