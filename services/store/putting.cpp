#include "shardwire/services/store/putting.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/services/store/contents.hpp"
#include "shardwire/services/store/exit_lines.hpp"
#include "shardwire/transport/device/background_digest.hpp"
#include "shardwire/transport/device/device_context.hpp"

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

/// What a put needs from its caller's thread.
struct put_plan {
  begin_put asked;
  bool is_spread = false;
  std::string chosen_run;
  std::vector<view> buffers;
  replica_list replicas;
  future<void> ready;
};

future<void> write_blobs(store_operation call, const std::vector<view>& buffers,
                         const storage_map& room) {
  SHARDWIRE_CO_TRY(blobs, opened_map::of(room));
  std::vector<std::vector<transfer_item>> by_blob(room.blobs.size());
  for (uint32_t i = 0; i < buffers.size(); ++i) {
    SHARDWIRE_CO_TRY(target, blobs.locate(i, copy_of(buffers[i].geometry, {})));
    by_blob[room.blob_of[i]].push_back({std::move(target), buffers[i]});
  }
  std::vector<future<void>> writes;
  writes.reserve(by_blob.size());
  for (size_t i = 0; i < by_blob.size(); ++i)
    writes.push_back(
        at_volume(room.blobs[i].where,
                  completion_of(call.runner.self.transfers().write(
                      by_blob[i], {.timeout = call.timeout, .stream = gpu_stream::none()}))));
  auto done = when_all(writes);
  co_return co_await done;
}

/// Everything before the commit.
future<void> upload(store_operation call, put_plan& plan) {
  SHARDWIRE_CO_CHECK(plan.ready);
  plan.asked.run_age = call.runner.age_in_run(plan.chosen_run).count();
  SHARDWIRE_CO_TRY(room, call.ask(std::move(plan.asked)));
  SHARDWIRE_CO_CHECK(write_blobs(call, plan.buffers, room));
  if (plan.replicas.parts.empty())
    co_return {};
  SHARDWIRE_CO_TRY(sums, digest_in_background(call.runner.self.transfers(),
                                              std::make_shared<std::vector<digest_part>>(
                                                  std::move(plan.replicas.parts))));
  for (size_t i = 0; i < sums.size(); ++i)
    plan.replicas.boxes[i].sum = sums[i];
  co_return {};
}

future<void> commit(store_operation call, commit_put asked, bool has_other_writers) {
  while (true) {
    if (has_other_writers) { // A line that the volume has refused is replaced.
      SHARDWIRE_CO_TRY(line,
                       at_volume(call.home(), open_exit_line(call.runner.self.transfers(),
                                                             call.home().volume, asked.exit_line)));
      asked.exit_line = line;
    }
    SHARDWIRE_AWAIT(is_committed, call.ask(asked));
    if (is_committed == false)
      continue;
    if (auto code = is_committed ? errc{} : is_committed.error().code;
        code == errc::deadline || code == errc::cancelled || code == errc::peer_lost)
      is_committed.error().cause += "; the key may have the old value or the new one";
    co_return is_committed.map([](bool) {});
  }
}

future<void> put(store_operation call, put_plan plan) {
  auto& runner = call.runner;
  auto& asked = plan.asked;
  for (size_t i = 0; i < (plan.is_spread ? runner.places.size() : 1); ++i)
    if (const auto& one = runner.places[(call.volume + i) % runner.places.size()];
        !one.volume.is_lost())
      asked.places.push_back(one);
  // The home gives up first, since only it knows which volume is silent.
  asked.timeout = (plan.is_spread ? call.timeout - call.timeout / 50 : call.timeout).count();
  auto home_deadline = now() + duration{asked.timeout};
  asked.client = runner.id;
  auto id = asked.id;
  bool has_other_writers = asked.writers > 1;
  if (has_other_writers)
    runner.homes_with_shares.insert(call.volume);
  SHARDWIRE_AWAIT(outcome, upload(call, plan));
  if (outcome) {
    SHARDWIRE_AWAIT(committed,
                    commit(call, {id, 0, std::move(plan.replicas.boxes)}, has_other_writers));
    outcome = committed;
  } else if (is_loss(outcome.error()) && now() >= home_deadline) {
    // A home that has given up drops the blobs, which looks like a lost volume.
    outcome = unexpected{at_volume(call.home(), detail::timed_out(call.timeout))};
  }
  if (!outcome)
    runner.volumes.tell(call.home().volume, let_go{id});
  co_return outcome;
}

} // namespace

expected<prepared_operation> make_put(size_t home, const put_request& asked,
                                      const put_options& options, const run_id& run) {
  if (options.writers < 1)
    return fail(errc::invalid_argument,
                "writers is {}; pass at least 1, since this writer counts too", options.writers);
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
  put_plan plan{std::move(first),    asked.is_spread,
                options.run,         std::move(listed.buffers),
                std::move(replicas), work_queued_on(options.stream, read)};
  return prepared_operation{home, asked.key,
                            [plan = std::move(plan)](store_operation call) mutable {
                              return put(call, std::move(plan));
                            }};
}

} // namespace shardwire::storage
