#include "shardwire/services/store/getting.hpp"

#include <deque>

#include "shardwire/services/store/contents.hpp"
#include "shardwire/services/sync/buffer_set.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire::storage {
namespace {

/// Tensors that need a cast pass through this much host memory.
constexpr int64_t cast_bytes = 16 << 20;

expected<box> box_of(const std::vector<index_range>& slice, const dims& shape) {
  if (slice.size() > shape.size())
    return fail(errc::invalid_argument,
                "the slice has {} dimensions, and the shape is {}; drop some", slice.size(),
                to_string(shape));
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

class getting final : public store_operation {
public:
  getting(size_t home, get_request asked, bool stages, future<void> ready,
          std::shared_ptr<stored_value> result)
      : store_operation(home, asked.key),
        asked_(std::move(asked)),
        stages_(stages),
        ready_(std::move(ready)),
        result_(std::move(result)) {}

private:
  struct cast {
    place where;
    handle source;
    view target;
    std::string tensor;
  };

  void begin() override {
    after({ready_}, [this](const expected<void>& ready) { ready ? look() : finish(ready); });
  }

  void look() {
    ask(look_up{id_, key_}, [this](const record& found) {
      if (failed_ && failed_->first == found.id)
        return finish(unexpected{failed_->second});
      record_ = found.id;
      if (auto begun = read(found); !begun)
        finish(begun);
    });
  }

  expected<weights> destinations(const value_index& index) {
    auto all = asked_.into;
    std::set<std::string_view> filled;
    for (const auto& one : asked_.into)
      filled.insert(one.name);
    if (!asked_.slice.empty() && !index.tensors.contains(key_))
      return fail(errc::invalid_argument, "it holds no lone tensor; get it with no slice");
    for (auto& one : all)
      if (!asked_.slice.empty() && one.name == key_) {
        const auto& shape = index.tensors.at(key_).shape;
        SHARDWIRE_TRY(region, box_of(asked_.slice, shape));
        if (one.part || one.memory.geometry.shape != region.shape)
          return fail(errc::plan, "the slice has shape {}; give a plain tensor of that shape",
                      to_string(region.shape));
        one = weight::shard_at(key_, one.memory, shape, region.offset);
      }
    if (stages_)
      SHARDWIRE_CHECK(stage(all));
    glob_set fetched{asked_.fetch};
    for (const auto& [name, whole] : index.tensors) {
      if (filled.contains(name) || !fetched.matches(name))
        continue;
      SHARDWIRE_TRY(region,
                    name == key_ ? box_of(asked_.slice, whole.shape) : box::whole(whole.shape));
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

  expected<void> read(const record& found) {
    *result_ = {{}, found.version, found.format};
    casts_.clear();
    SHARDWIRE_TRY(index, value_index::of(found.shares));
    SHARDWIRE_TRY(wanted, destinations(index).and_then(catalog_wanted));
    SHARDWIRE_TRY(made,
                  plan_reads(index.sources(), wanted.contents,
                             {.reader = static_cast<uint32_t>(id_), .ignore = asked_.ignore}));
    transfer_list items;
    for (size_t source = 0; source < found.shares.size(); ++source) {
      SHARDWIRE_TRY(blobs, opened_map::of(found.shares[source].map));
      const auto& offered = index.catalogs[source];
      for (const auto& one : made.by_source[source]) {
        auto [from, to] = made.memory_of(one, offered, wanted.contents);
        auto buffer = offered.entries[one.source_entry].buffer;
        const auto& local = wanted.buffers[wanted.contents.entries[one.target_entry].buffer];
        // Cut by the source's bytes, since those wait on the host.
        auto blocks = from.type == to.type ? std::vector<geometry_pair>{{to, from}}
                                           : cut_into_blocks(to, from, cast_bytes / 4);
        for (auto& [here, there] : blocks) {
          SHARDWIRE_TRY(remote, blobs.locate(buffer, std::move(there)));
          view target{local.data(), std::move(here), local.owner, local.device};
          if (from.type == to.type)
            items.add(blobs.place_of(buffer), {std::move(remote), std::move(target)});
          else
            casts_.push_back({blobs.place_of(buffer), std::move(remote), std::move(target),
                              offered.name_of(offered.entries[one.source_entry])});
        }
      }
    }
    may_have_written_ = !stages_ && !asked_.into.empty();
    transfer(direction::read, items, [this](const expected<void>& outcome) { go_on(outcome); });
    return {};
  }

  void go_on(const expected<void>& outcome) {
    // A value that was replaced may have had to make room. The home knows.
    if (!outcome && is_loss(outcome.error())) {
      failed_ = {record_, outcome.error()};
      return look();
    }
    if (!outcome || (casts_.empty() && staged_.empty()))
      return finish(outcome);
    if (casts_.empty()) {
      may_have_written_ = true;
      return after({convert_in_background(runner_->box.transfers(), std::exchange(staged_, {}))},
                   [this](const expected<void>& copied) { finish(copied); });
    }
    if (auto begun = cast_some(); !begun)
      finish(begun);
  }

  expected<void> cast_some() {
    if (!staging_) {
      SHARDWIRE_TRY(block, view::allocate(dtype::u8, {cast_bytes}));
      staging_ = block;
    }
    transfer_list items;
    std::vector<conversion> work;
    for (int64_t used = 0; !casts_.empty() && used <= cast_bytes - cast_bytes / 4;) {
      auto& [where, source, target, tensor] = casts_.front();
      auto landing =
          dense_at(*staging_, used, source.geometry().type, source.geometry().shape);
      used += aligned_for_any_dtype(landing.geometry.bytes());
      items.add(where, {source, landing});
      work.push_back({landing, std::move(target), std::move(tensor)});
      casts_.pop_front();
    }
    converting_ = std::move(work);
    transfer(direction::read, items, [this](const expected<void>& arrived) {
      auto all = std::exchange(converting_, {});
      if (!arrived)
        return go_on(arrived);
      after({convert_in_background(runner_->box.transfers(), std::move(all))},
            [this](const expected<void>& converted) { go_on(converted); });
    });
    return {};
  }

  void end(expected<void>& outcome) override {
    if (!outcome && may_have_written_)
      outcome.error().cause += "; the destination may be partly written";
    staged_.clear();
    runner_->lines.tell(home().volume, let_go{id_});
    asked_.into.clear();
    casts_.clear();
    converting_.clear();
  }

  const uint64_t id_ = random_id();
  get_request asked_;
  const bool stages_;
  future<void> ready_;
  std::shared_ptr<stored_value> result_;
  uint64_t record_ = 0;
  std::optional<std::pair<uint64_t, error>> failed_;
  std::deque<cast> casts_;
  std::vector<conversion> converting_;
  std::optional<view> staging_;
  std::vector<conversion> staged_;
  bool may_have_written_ = false;
};

} // namespace

expected<std::shared_ptr<store_operation>> make_get(size_t home, get_request asked,
                                                    const get_options& options,
                                                    std::shared_ptr<stored_value> result) {
  std::vector<view> targets;
  for (auto& one : asked.into) {
    if (auto fine = check_writable(one.memory); !fine)
      return fail_tensor(fine.error().code, one.name, "{}", fine.error().cause);
    targets.push_back(one.memory = with_deferred_release(std::move(one.memory)));
  }
  SHARDWIRE_TRY(homes, device_context::gpus_of(targets));
  return std::make_shared<getting>(home, std::move(asked), options.stage,
                                   work_queued_on(options.stream, homes), std::move(result));
}

} // namespace shardwire::storage
