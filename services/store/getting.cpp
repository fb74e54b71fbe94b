#include "shardwire/services/store/getting.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/services/store/contents.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire::storage {
namespace {

expected<box> box_of(const std::vector<index_range>& slice, const dims& shape) {
  if (slice.size() > shape.size())
    return fail(errc::invalid_argument,
                "the slice has {} dimensions, and the stored tensor has shape {}; use a slice with "
                "fewer dimensions",
                slice.size(), to_string(shape));
  auto region = box::whole(shape);
  for (size_t i = 0; i < slice.size(); ++i) {
    auto clamp = [size = shape[i]](int64_t index) {
      return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
    };
    region.offset[i] = clamp(slice[i].begin);
    region.shape[i] = std::max<int64_t>(clamp(slice[i].end) - region.offset[i], 0);
  }
  return region;
}

/// The steps of one get.
class getting {
public:
  getting(store_operation call, get_request asked, bool stages, stored_value& result)
      : call_(call), asked_(std::move(asked)), stages_(stages), result_(&result) {}

  future<void> run() {
    std::optional<std::pair<uint64_t, error>> failed;
    while (true) {
      SHARDWIRE_CO_TRY(found, call_.ask(look_up{id, asked_.key}));
      if (failed && failed->first == found.id)
        co_return unexpected{failed->second};
      SHARDWIRE_AWAIT(outcome, read(found));
      if (outcome)
        break;
      // A value that was replaced may have had to make room. The home knows.
      if (!is_loss(outcome.error()))
        co_return outcome;
      failed.emplace(found.id, outcome.error());
    }
    if (!staged_.empty()) {
      may_have_written = true;
      SHARDWIRE_CO_CHECK(convert_in_background(call_.runner.self.transfers(), std::move(staged_)));
    }
    co_return {};
  }

  const uint64_t id = random_id();
  bool may_have_written = false;

private:
  struct volume_reads {
    place where;
    program_builder builder;
    read_program program;
  };

  expected<weights> destinations(const value_index& index) {
    auto all = asked_.into;
    std::set<std::string_view> filled;
    for (const auto& one : asked_.into)
      filled.insert(one.name);
    if (!asked_.slice.empty() && !index.tensors.contains(asked_.key))
      return fail(errc::invalid_argument,
                  "the value is not a single tensor, so it cannot be sliced; get it with no slice");
    for (auto& one : all)
      if (!asked_.slice.empty() && one.name == asked_.key) {
        const auto& shape = index.tensors.at(asked_.key).shape;
        SHARDWIRE_TRY(region, box_of(asked_.slice, shape));
        if (one.part || one.memory.geometry.shape != region.shape)
          return fail(errc::plan,
                      "the slice has shape {}; give an unsharded destination of that shape",
                      to_string(region.shape));
        one = weight::shard_at(asked_.key, one.memory, shape, region.offset);
      }
    if (stages_)
      SHARDWIRE_CHECK(stage(all));
    glob_set fetched{asked_.fetch};
    for (const auto& [name, whole] : index.tensors) {
      if (filled.contains(name) || !fetched.matches(name))
        continue;
      SHARDWIRE_TRY(
          region, name == asked_.key ? box_of(asked_.slice, whole.shape) : box::whole(whole.shape));
      SHARDWIRE_TRY(memory, view::allocate(whole.type, region.shape));
      result_->fetched[name] = memory;
      all.push_back(weight::shard_at(name, memory, whole.shape, region.offset));
    }
    return all;
  }

  /// Puts new host memory in the place of each destination.
  expected<void> stage(weights& all) {
    SHARDWIRE_CHECK(catalog_wanted(all));
    staged_.clear();
    for (auto& one : all) {
      SHARDWIRE_TRY(copy, view::allocate(one.memory.geometry.type, one.memory.geometry.shape));
      staged_.push_back({copy, std::exchange(one.memory, copy)});
    }
    return {};
  }

  /// The reads from each volume, by its number.
  expected<std::map<int64_t, volume_reads>> plan(const record& found, int64_t slot_bytes) {
    SHARDWIRE_TRY(index, value_index::of(found.shares));
    SHARDWIRE_TRY(wanted, destinations(index).and_then(catalog_wanted));
    SHARDWIRE_TRY(made, plan_reads(index.sources(), wanted.contents,
                                   {.reader = static_cast<uint32_t>(id), .ignore = asked_.ignore}));
    std::map<int64_t, volume_reads> all;
    for (size_t source = 0; source < found.shares.size(); ++source) {
      SHARDWIRE_TRY(blobs, opened_map::of(found.shares[source].map));
      const auto& offered = index.catalogs[source];
      for (const auto& one : made.by_source[source]) {
        auto [from, to] = made.memory_of(one, offered, wanted.contents);
        const auto& entry = offered.entries[one.source_entry];
        const auto& local = wanted.buffers[wanted.contents.entries[one.target_entry].buffer];
        SHARDWIRE_TRY(remote, blobs.locate(entry.buffer, std::move(from)));
        const auto& where = blobs.place_of(entry.buffer);
        auto reads = all.find(where.number);
        if (reads == all.end())
          reads = all.emplace(where.number, volume_reads{where, program_builder{slot_bytes}}).first;
        SHARDWIRE_CHECK(reads->second.builder.read_and_cast(
            remote, {local.data(), std::move(to), local.owner, local.device},
            offered.name_of(entry)));
      }
    }
    for (auto& [number, reads] : all) {
      SHARDWIRE_TRY(program, reads.builder.finish());
      reads.program = std::move(program);
    }
    return all;
  }

  static future<void> read_volume(execution& run, const volume_reads& reads) {
    SHARDWIRE_AWAIT(outcome, execute(run, reads.program, {reads.where.volume.id}));
    if (!outcome && outcome.error().code == errc::invalid_argument)
      co_return outcome; // A cast that overflows is no fault of the volume.
    auto blamed = at_volume(reads.where, future<void>::of(outcome));
    co_return co_await blamed;
  }

  future<void> read(const record& found) {
    *result_ = {{}, found.version, found.format};
    SHARDWIRE_CO_TRY(landing, call_.runner.landing());
    SHARDWIRE_CO_TRY(all, plan(found, landing->slot_bytes));
    may_have_written = !stages_ && !asked_.into.empty();
    execution run{call_.runner.self.transfers(), landing, {}, now() + call_.timeout};
    std::vector<future<void>> reads;
    reads.reserve(all.size());
    for (const auto& [number, one] : all)
      reads.push_back(read_volume(run, one));
    auto done = all_or_cancel(reads);
    co_return co_await done;
  }

  store_operation call_;
  get_request asked_;
  const bool stages_;
  stored_value* result_;
  std::vector<conversion> staged_;
};

future<void> get(store_operation call, get_request asked, bool stages, future<void> ready,
                 std::shared_ptr<stored_value> result) {
  SHARDWIRE_CO_CHECK(ready);
  getting steps{call, std::move(asked), stages, *result};
  SHARDWIRE_AWAIT(outcome, steps.run());
  if (!outcome && steps.may_have_written)
    outcome.error().cause += "; the destination may be partly written";
  call.runner.volumes.tell(call.home().volume, let_go{steps.id});
  co_return outcome;
}

} // namespace

expected<prepared_operation> make_get(size_t home, get_request asked, const get_options& options,
                                      std::shared_ptr<stored_value> result) {
  std::vector<view> targets;
  for (auto& one : asked.into) {
    if (auto fine = check_writable(one.memory); !fine)
      return fail_tensor(fine.error().code, one.name, "{}", fine.error().cause);
    targets.push_back(one.memory = with_deferred_release(std::move(one.memory)));
  }
  SHARDWIRE_TRY(homes, device_context::gpus_of(targets));
  prepared_operation made{home, asked.key};
  made.start = [asked = std::move(asked), stages = options.stage,
                ready = work_queued_on(options.stream, homes),
                result = std::move(result)](store_operation call) mutable {
    return get(call, std::move(asked), stages, ready, std::move(result));
  };
  return made;
}

} // namespace shardwire::storage
