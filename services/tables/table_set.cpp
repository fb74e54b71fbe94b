#include "shardwire/actors/table_set.hpp"

#include <thread>

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/services/tables/resharder.hpp"
#include "shardwire/transport/device/background_digest.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire {
namespace {

constexpr sealed_format tables_format{"SWT", 1, "handle of tables"};

const error tables_closed{errc::cancelled, "the tables were closed"};

/// In the actor, which holds the engine. It fails once that has ended.
future<digest> digest_through(service_ref& actor, const std::shared_ptr<tables::group_state>& group,
                              digest_part part) {
  promise<digest> result;
  part.memory = with_deferred_release(std::move(part.memory));
  actor.post([group, result, parts = std::make_shared<std::vector<digest_part>>(1, part)] {
    digest_in_background(*group->transfers, parts).on_done([result](const auto& sums) {
      result.set(sums.map([](const std::vector<digest>& all) { return all.front(); }));
    });
  });
  return result.get_future();
}

} // namespace

expected<tables_handle> tables_handle::from_bytes(std::string_view bytes) {
  return tables_format.unpack<tables_handle>(bytes);
}

std::string tables_handle::to_bytes() const {
  return tables_format.seal(encode(*this));
}

struct table_set::state : std::enable_shared_from_this<state> {
  ~state() {
    if (actor)
      actor->stop(tables_closed);
  }

  expected<void> claim() const {
    auto& others = *rank->others;
    std::lock_guard lock{others.mutex};
    if (others.closed)
      return unexpected{*others.closed};
    if (others.ranks.empty())
      return fail(errc::invalid_argument, "the ranks do not know each other; call connect first");
    if (std::exchange(others.is_busy, true))
      return fail(errc::invalid_argument, "a reshard is under way on this rank; wait for it");
    return {};
  }

  void release() const {
    std::lock_guard lock{rank->others->mutex};
    rank->others->is_busy = false;
    rank->others->wake();
  }

  /// On a thread of its own, since hooks and a GPU's allocator block.
  template <class T, class Work>
  future<T> start(std::optional<duration> timeout, const Work& work) {
    if (auto claimed = claim(); !claimed)
      return future<T>::of(unexpected{claimed.error()});
    auto call =
        std::make_shared<tables::commit_round>(rank->others, timeout.value_or(rank->wire.timeout));
    promise<T> result;
    result.on_cancel([call](const error& reason) { call->cancel(reason); });
    try {
      std::thread{[self = shared_from_this(), call, result, work]() mutable {
        auto outcome = work(*self->rank, *call);
        std::exchange(self, nullptr)->release();
        result.set(std::move(outcome));
      }}.detach();
    } catch (const std::system_error& problem) {
      release();
      result.set(fail(errc::limit, "cannot start a thread: {}; raise `ulimit -u`", problem.what()));
    }
    return result.get_future();
  }

  std::unique_ptr<tables::resharder> rank;
  std::shared_ptr<service_ref> actor;
};

expected<table_set> table_set::make(tables::services wire, std::vector<embedding_table> all,
                                    const table_plan& plan, table_options options) {
  if (options.rank < 0 || options.budget < 0)
    return fail(errc::invalid_argument, "the rank is {} and the budget {}; neither can be negative",
                options.rank, options.budget);
  SHARDWIRE_TRY(checked, check_tables(std::move(all)));
  SHARDWIRE_TRY(layout, lay_out(checked, plan));
  SHARDWIRE_TRY(
      home, device_context::of(options.gpu ? device{device_kind::cuda, *options.gpu} : device{}));
  auto made = std::make_shared<state>();
  made->rank = std::make_unique<tables::resharder>(std::move(wire), std::move(checked),
                                                   std::move(layout), std::move(options), home);
  SHARDWIRE_CHECK(made->rank->fill());
  auto others = made->rank->others;
  SHARDWIRE_TRY(actor, made->rank->wire.spawn(
                           tables::actor_name(others->own.id), [others](service_actor& self) {
                             return tables::group_state::make_service(self, others);
                           }));
  made->actor = actor;
  made->rank->wire.digest_of = [actor, others](const digest_part& part) {
    return digest_through(*actor, others, part);
  };
  return table_set{std::move(made)};
}

const tables_handle& table_set::handle() const {
  return state_->rank->others->own;
}

expected<void> table_set::connect(std::vector<tables_handle> ranks) const {
  return state_->rank->connect(std::move(ranks));
}

expected<std::vector<table_shard>> table_set::shards() const {
  return state_->rank->shards();
}

future<reshard_report> table_set::reshard(const table_plan& plan, std::optional<duration> timeout,
                                          gpu_stream stream, std::optional<int64_t> step) const {
  return state_->start<reshard_report>(timeout, [plan, stream, step](auto& rank, auto& call) {
    return rank.reshard(call, plan, stream, step);
  });
}

future<reshard_report> table_set::refuse(const error& reason, std::optional<duration> timeout,
                                         std::optional<int64_t> step) const {
  return state_->start<reshard_report>(timeout, [reason, step](auto& rank, auto& call) {
    return rank.reshard(call, unexpected{reason}, {}, step);
  });
}

future<bool> table_set::settle(plan_choice choice, std::optional<duration> timeout) const {
  return state_->start<bool>(
      timeout, [choice](auto& rank, auto& call) { return rank.settle(call, choice); });
}

table_status table_set::status() const {
  return state_->rank->status();
}

future<void> table_set::close() const {
  auto checked = state_->rank->old_shards().check();
  promise<void> result;
  state_->actor->stop(tables_closed).on_done([result, checked](const auto&) {
    result.set(checked);
  });
  return result.get_future();
}

} // namespace shardwire
