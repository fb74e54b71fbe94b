#include "shardwire/actors/store/putting.hpp"

#include "shardwire/actors/store/contents.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/net/token.hpp"

namespace shardwire::storage {
namespace {

class putting final : public errand {
public:
  putting(size_t home, begin_put asked, bool is_spread, std::vector<view> buffers,
          future<void> ready)
      : errand(home, asked.key),
        id_(asked.id),
        asked_(std::move(asked)),
        is_spread_(is_spread),
        buffers_(std::move(buffers)),
        ready_(std::move(ready)) {}

private:
  void begin() override {
    const auto& all = runner_->places;
    for (size_t i = 0; i < (is_spread_ ? all.size() : 1); ++i)
      if (const auto& one = all[(volume_ + i) % all.size()]; !one.volume.is_lost())
        asked_.places.push_back(one);
    // The home gives up first, since only it knows which shelf is silent.
    asked_.timeout = (is_spread_ ? timeout_ - timeout_ / 50 : timeout_).count();
    home_deadline_ = now() + duration{asked_.timeout};
    if (asked_.writers > 1)
      runner_->owes_goodbye.insert(volume_);
    after({ready_}, [this](const expected<void>& ready) {
      if (!ready)
        return finish(ready);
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
      if (!written)
        return finish(written);
      is_committing_ = true;
      ask(commit_put{id_}, [this](nothing) { finish({}); });
    });
    return {};
  }

  void end(expected<void>& outcome) override {
    buffers_.clear();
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
  begin_put asked_;
  bool is_spread_;
  std::vector<view> buffers_;
  future<void> ready_;
  moment home_deadline_ = moment::max();
  bool is_committing_ = false;
};

} // namespace

expected<std::shared_ptr<errand>> make_put(size_t home, const put_request& asked,
                                           const put_options& options) {
  if (options.writers < 1)
    return fail(errc::invalid_argument, "writers is {}; count this one", options.writers);
  if (options.writers > 1 && !options.version)
    return fail_tensor(errc::invalid_argument, asked.key,
                       "{} writers need a version, or shards of two values could mix; give all the "
                       "same number, such as the step's",
                       options.writers);
  SHARDWIRE_TRY(listed, catalog_offered(asked.tensors, {options.replicated, true}));
  SHARDWIRE_CHECK(cuda::contexts_of(listed.buffers));
  begin_put first{random_id(),     asked.key,       asked.format,
                  options.version, options.writers, describe(asked.tensors, listed.contents)};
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
    one = cuda::with_deferred_release(std::move(one));
  }
  auto ready = cuda::work_queued_on(options.stream, listed.buffers);
  return std::make_shared<putting>(home, std::move(first), asked.is_spread,
                                   std::move(listed.buffers), ready);
}

} // namespace shardwire::storage
