#include "shardwire/services/store/putting.hpp"

#include "shardwire/services/store/contents.hpp"
#include "shardwire/services/store/exit_lines.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_digest.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire::storage {
namespace {

/// The boxes of `put_request::replicas`, and the memory of each.
struct replica_list {
  static expected<replica_list> of(const weights& tensors) {
    replica_list made;
    if (tensors.empty())
      return made;
    SHARDWIRE_TRY(listed, catalog_offered(tensors));
    SHARDWIRE_CHECK(device_context::gpus_of(listed.buffers));
    for (auto& one : listed.buffers)
      one = with_deferred_release(std::move(one));
    for (const auto& entry : listed.contents.entries) {
      const auto& form = listed.contents.forms[entry.form];
      const auto& buffer = listed.buffers[entry.buffer];
      view memory{buffer.data(), form.memory, buffer.owner, buffer.device};
      memory.geometry.offset = entry.offset;
      made.boxes.push_back({listed.contents.name_of(entry), form.region.offset, form.region.shape});
      made.parts.push_back(digest_part::of(memory, form.global_shape, form.region.offset));
    }
    return made;
  }

  std::vector<unstored_replica> boxes;
  std::vector<digest_part> parts;
};

class putting final : public store_operation {
public:
  putting(size_t home, begin_put asked, bool is_spread, std::string chosen_run,
          std::vector<view> buffers, replica_list replicas, future<void> ready)
      : store_operation(home, asked.key),
        id_(asked.id),
        has_other_writers_(asked.writers > 1),
        asked_(std::move(asked)),
        is_spread_(is_spread),
        chosen_run_(std::move(chosen_run)),
        buffers_(std::move(buffers)),
        replicas_(std::move(replicas)),
        ready_(std::move(ready)) {}

private:
  void begin() override {
    const auto& all = runner_->places;
    for (size_t i = 0; i < (is_spread_ ? all.size() : 1); ++i)
      if (const auto& one = all[(volume_ + i) % all.size()]; !one.volume.is_lost())
        asked_.places.push_back(one);
    // The home gives up first, since only it knows which volume is silent.
    asked_.timeout = (is_spread_ ? timeout_ - timeout_ / 50 : timeout_).count();
    home_deadline_ = now() + duration{asked_.timeout};
    asked_.client = runner_->id;
    if (has_other_writers_)
      runner_->homes_with_shares.insert(volume_);
    after({ready_}, [this](const expected<void>& ready) {
      if (!ready)
        return finish(ready);
      asked_.run_age = runner_->age_in_run(chosen_run_).count();
      ask(std::move(asked_), [this](const storage_map& room) {
        if (auto begun = write(room); !begun)
          finish(begun);
      });
    });
  }

  expected<void> write(const storage_map& room) {
    SHARDWIRE_TRY(blobs, opened_map::of(room));
    transfer_list items;
    for (uint32_t i = 0; i < buffers_.size(); ++i) {
      SHARDWIRE_TRY(target, blobs.locate(i, copy_of(buffers_[i].geometry, {})));
      items.add(blobs.place_of(i), {std::move(target), buffers_[i]});
    }
    transfer(direction::write, items, [this](const expected<void>& written) {
      written ? digest_replicas() : finish(written);
    });
    return {};
  }

  void digest_replicas() {
    if (replicas_.parts.empty())
      return find_exit_line();
    auto sums = digest_in_background(
        runner_->box.transfers(),
        std::make_shared<std::vector<digest_part>>(std::exchange(replicas_.parts, {})));
    after({end_of(sums)}, [this, sums](const expected<void>& done) {
      if (!done)
        return finish(done);
      auto values = *sums.get();
      for (size_t i = 0; i < values.size(); ++i)
        replicas_.boxes[i].sum = values[i];
      find_exit_line();
    });
  }

  void find_exit_line(uint64_t broken = 0) {
    if (!has_other_writers_)
      return commit(0);
    auto line = open_exit_line(runner_->box.transfers(), home().volume, broken);
    after({end_of(line)}, [this, line](const expected<void>& opened) {
      opened ? commit(*line.get()) : finish(unexpected{at_volume(home(), opened.error())});
    });
  }

  void commit(uint64_t exit_line) {
    is_committing_ = true;
    ask(commit_put{id_, exit_line, replicas_.boxes}, [this, exit_line](bool is_committed) {
      is_committed ? finish({}) : find_exit_line(exit_line);
    });
  }

  template <class T>
  static future<void> end_of(const future<T>& work) {
    return work.then([](const T&) { return expected<void>{}; });
  }

  void end(expected<void>& outcome) override {
    buffers_.clear();
    replicas_ = {};
    if (outcome)
      return;
    runner_->lines.tell(home().volume, let_go{id_});
    // A home that has given up drops the blobs, which looks like a lost volume.
    if (!is_committing_ && is_loss(outcome.error()) && now() >= home_deadline_)
      outcome = unexpected{at_volume(home(), detail::timed_out(timeout_))};
    if (auto code = outcome.error().code;
        is_committing_ &&
        (code == errc::deadline || code == errc::cancelled || code == errc::peer_lost))
      outcome.error().cause += "; the key may have the old value or the new one";
  }

  uint64_t id_;
  bool has_other_writers_;
  begin_put asked_;
  bool is_spread_;
  std::string chosen_run_;
  std::vector<view> buffers_;
  replica_list replicas_;
  future<void> ready_;
  moment home_deadline_ = moment::max();
  bool is_committing_ = false;
};

} // namespace

expected<std::shared_ptr<store_operation>> make_put(size_t home, const put_request& asked,
                                                    const put_options& options, const run_id& run) {
  if (options.writers < 1)
    return fail(errc::invalid_argument, "writers is {}; count this one", options.writers);
  if (options.writers > 1 && !options.version)
    return fail_tensor(errc::invalid_argument, asked.key,
                       "{} writers need a version, or shards of two values could mix; give all the "
                       "same number, such as the step's",
                       options.writers);
  SHARDWIRE_TRY(listed, catalog_offered(asked.tensors, {options.replicated, true}));
  SHARDWIRE_CHECK(device_context::gpus_of(listed.buffers));
  begin_put first{random_id(),     asked.key,       asked.format,
                  options.version, options.writers, describe(asked.tensors, listed.contents)};
  first.agreed = asked.agreed;
  first.run = run;
  bool has_shards = std::any_of(asked.tensors.begin(), asked.tensors.end(),
                                [](const weight& one) { return one.part || one.partial; });
  if (options.writers == 1 && (has_shards || listed.contents.names->size() < asked.tensors.size()))
    if (auto whole = value_index::of({{first.tensors}}).and_then(&value_index::check_complete);
        !whole) {
      whole.error().cause += ", or give the number of writers";
      return unexpected{whole.error()};
    }
  for (auto& one : listed.buffers) {
    first.sizes.push_back(one.geometry.bytes());
    one = with_deferred_release(std::move(one));
  }
  SHARDWIRE_TRY(replicas, replica_list::of(asked.replicas));
  auto read = listed.buffers;
  for (const auto& one : replicas.parts)
    read.push_back(one.memory);
  return std::make_shared<putting>(home, std::move(first), asked.is_spread, options.run,
                                   std::move(listed.buffers), std::move(replicas),
                                   work_queued_on(options.stream, read));
}

} // namespace shardwire::storage
