#include "shardwire/services/reshard.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/services/host/service_host.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"
#include "shardwire/tensor/plan/weight_catalog.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/transport/executor/executor.hpp"

namespace shardwire {

namespace {

struct reshard_order {
  std::vector<caf::actor> sources;
  weight_catalog wanted;
  std::vector<std::string> ignore;
  future<void> ready;
  moment deadline;
};

expected<std::vector<read_program>> plan_programs(const std::vector<advertisement>& sources,
                                                  const reshard_order& order, int64_t slot_bytes) {
  std::vector<catalog> offered;
  std::vector<const catalog*> pointers;
  offered.reserve(sources.size());
  pointers.reserve(sources.size());
  for (const auto& one : sources)
    pointers.push_back(&offered.emplace_back(catalog_of(one.bindings)));
  const auto& wanted = order.wanted.contents;
  SHARDWIRE_TRY(made,
                plan_reads(pointers, wanted,
                           {.reader = static_cast<uint32_t>(random_id()), .ignore = order.ignore}));
  std::vector<read_program> programs;
  for (size_t source = 0; source < sources.size(); ++source) {
    program_builder builder{slot_bytes};
    for (const auto& read : made.by_source[source]) {
      auto [from, to] = made.memory_of(read, offered[source], wanted);
      const auto& entry = offered[source].entries[read.source_entry];
      const auto& local = order.wanted.buffers[wanted.entries[read.target_entry].buffer];
      SHARDWIRE_TRY(remote, sources[source].handles[entry.buffer].with(std::move(from)));
      SHARDWIRE_CHECK(
          builder.read_and_cast(remote, {local.data(), std::move(to), local.owner, local.device},
                                offered[source].name_of(entry)));
    }
    SHARDWIRE_TRY(program, builder.finish());
    programs.push_back(std::move(program));
  }
  return programs;
}

future<transfer_report> reshard(engine& transfers, reshard_order order) {
  std::vector<future<advertisement>> asked;
  for (const auto& one : std::exchange(order.sources, {}))
    asked.push_back(ask<advertisement>(one, caf::get_atom_v));
  std::vector<advertisement> sources;
  for (auto& one : asked) {
    auto said = co_await one;
    if (!said)
      co_return fail(said.error().code, "buffer actor {}: {}", sources.size(),
                     to_string(said.error()));
    sources.push_back(std::move(*said));
  }
  SHARDWIRE_CO_TRY(landing, make_host_landing(transfers.core().options.staging_budget));
  SHARDWIRE_CO_TRY(programs, plan_programs(sources, order, landing->slot_bytes));
  SHARDWIRE_CO_CHECK(order.ready);
  execution run{transfers, landing, {}, order.deadline};
  std::vector<future<void>> reads;
  reads.reserve(programs.size());
  for (const auto& one : programs)
    reads.push_back(execute(run, one, {reads.size()}));
  SHARDWIRE_CO_CHECK(all_or_cancel(reads));
  co_return run.moved;
}

/// Planning can take long, so each call has an actor to itself.
struct resharding final : service {
  explicit resharding(service_actor& self) : transfers(self.transfers()) {}

  engine& transfers;
};

} // namespace

expected<future<transfer_report>> start_reshard(service_host& host, std::vector<caf::actor> sources,
                                                const weights& into,
                                                const reshard_options& options) {
  if (sources.empty())
    return fail(errc::invalid_argument, "there is no source; pass the buffer actors");
  SHARDWIRE_TRY(wanted, catalog_wanted(into));
  SHARDWIRE_TRY(homes, device_context::gpus_of(wanted.buffers));
  for (auto& one : wanted.buffers)
    one = with_deferred_release(std::move(one));
  auto timeout = bounded_wait(options.timeout.value_or(host.transfers().core().options.timeout));
  reshard_order order{std::move(sources), std::move(wanted), options.ignore,
                      work_queued_on(options.stream, homes), now() + timeout};
  SHARDWIRE_TRY(actor, host.spawn({}, [](service_actor& self) {
    return std::make_unique<resharding>(self);
  }));
  auto result =
      actor->run<resharding>([order = std::move(order), timeout](resharding& self) mutable {
        return with_deadline(reshard(self.transfers, std::move(order)), timeout,
                             detail::timed_out(timeout));
      });
  result.on_done([actor](const auto&) { actor->stop({errc::cancelled, "the reshard has ended"}); });
  bool lacks_owner = std::ranges::any_of(
      into, [](const weight& one) { return one.memory.owner.use_count() == 0; });
  return lacks_owner ? result.awaited_when_dropped() : result;
}

} // namespace shardwire
