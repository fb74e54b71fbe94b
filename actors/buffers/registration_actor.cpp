#include "shardwire/actors/buffers/registration_actor.hpp"

#include "shardwire/actors/await.hpp"
#include "shardwire/actors/spawn.hpp"
#include "shardwire/base/async/worker_pool.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/transport/device/lookup_scope.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {

using pin_results = std::vector<expected<std::shared_ptr<const pin>>>;

struct registration_request {
  std::vector<view> tensors;
  /// Runs in the registration actor, and may take the tensors.
  std::function<void(engine_core&, std::vector<view>, pin_results)> finish;
  bool is_scanned = false;
  std::shared_ptr<const segment_scan> seen;
  /// If it has any, this is no request but one scan for all of these.
  std::vector<registration_request_ptr> members;
  /// It waits for these first.
  std::vector<future<void>> streams;
  std::function<void(const error&)> give_up;
};

namespace {

/// The registration actor. It has a thread to itself, and runs one scan at a time on another.
class registrar final : public registration_actor::base {
public:
  registrar(caf::actor_config& config, engine_core* core)
      : registration_actor::base(config), core_(*core) {}

  const char* name() const override { return "shardwire.registration"; }
  void on_exit() override {
    unscanned_.clear();
    scanning_ ? scanner_.detach() : scanner_.join();
  }

  behavior_type make_behavior() override {
    detail::forbid_waiting_on_this_thread();
    return {
        [this](const registration_request_ptr& request) {
          if (request->members.empty()) {
            serve(request);
          } else {
            scanning_ = false;
            // What has waited may need no scan of its own once these are registered.
            for (const auto& list : {std::move(request->members), std::exchange(unscanned_, {})})
              for (const auto& one : list)
                serve(one);
          }
          scan_if_needed();
        },
        [](const actor_task_ptr& work) { std::exchange(work->run, {})(); }};
  }

private:
  void serve(const registration_request_ptr& request) {
    if (!request->streams.empty())
      return await_stream(request);
    auto& segments = *core_.segments;
    pin_list known; // Held, so that what needs no scan now still needs none below.
    for (size_t i = 0; !request->is_scanned && i < request->tensors.size(); ++i)
      if (segments.needs_scan(request->tensors[i]) &&
          !known.emplace_back(segments.find(request->tensors[i])))
        return unscanned_.push_back(request);
    auto pins = segments.acquire(request->tensors, request->seen);
    known.clear();
    request->finish(core_, std::move(request->tensors), std::move(pins));
  }

  void await_stream(const registration_request_ptr& request) {
    auto next = std::move(request->streams.back());
    request->streams.pop_back();
    await(this, core_.with_deadline(next), [this, request](const expected<void>& ready) {
      ready ? serve(request) : request->give_up(ready.error());
      scan_if_needed();
    });
  }

  void scan_if_needed() {
    if (unscanned_.empty() || std::exchange(scanning_, true))
      return;
    auto request = std::make_shared<registration_request>();
    request->members = std::exchange(unscanned_, {});
    for (const auto& member : request->members)
      request->tensors.insert(request->tensors.end(), member->tensors.begin(),
                              member->tensors.end());
    scanner_.post(
        [request, segments = core_.segments, self = caf::actor_cast<caf::actor>(this)]() mutable {
          request->seen = segments->look_at(request->tensors);
          request->tensors.clear();
          for (const auto& member : request->members) {
            member->is_scanned = true;
            member->seen = request->seen;
          }
          tell(std::exchange(self, nullptr), std::move(request));
        });
  }

  engine_core& core_;
  /// A scanner may block for long, as on Python's lock, while other tensors need no scan.
  worker_pool scanner_{1};
  bool scanning_ = false;
  std::vector<registration_request_ptr> unscanned_;
};

expected<std::vector<buffer>> make_buffers(const engine_core& core,
                                           const std::vector<view>& tensors,
                                           const std::vector<buffer_options>& options,
                                           const pin_results& pins) {
  lookup_scope once_each;
  std::vector<buffer> buffers;
  buffers.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    SHARDWIRE_TRY(exposed, core.expose(tensors[i], options[i], pins[i]));
    buffers.push_back(std::move(exposed));
  }
  return buffers;
}

} // namespace

expected<registration_actor> spawn_registration_actor(caf::actor_system& system,
                                                      engine& transfers) {
  auto& core = transfers.core();
  SHARDWIRE_TRY(actor, spawn_detached<registrar>(system, &core));
  core.loop->run_and_wait([&] {
    core.on_map_thread = [actor](task work) {
      tell(actor, std::make_shared<actor_task>(actor_task{std::move(work)}));
    };
    core.registrar = [actor](std::vector<view> tensors) {
      promise<pin_list> result;
      auto finish = [result](engine_core&, const std::vector<view>&, const pin_results& pins) {
        result.set(all_or_none(pins));
      };
      tell(actor, std::make_shared<registration_request>(
                      registration_request{std::move(tensors), finish}));
      return result.get_future();
    };
  });
  return caf::actor_cast<registration_actor>(actor);
}

future<std::vector<buffer>> expose_all(const registration_actor& registration,
                                       std::vector<std::pair<view, buffer_options>> tensors) {
  lookup_scope once_each;
  auto request = std::make_shared<registration_request>();
  std::vector<buffer_options> options;
  std::map<void*, std::vector<view>> by_stream;
  for (auto&& [tensor, chosen] : std::exchange(tensors, {})) {
    if (auto fine = engine_core::check_exposure(tensor, chosen); !fine)
      return future<std::vector<buffer>>::of(unexpected{fine.error()});
    if (tensor.device.kind == device_kind::cuda)
      by_stream[chosen.stream.handle].push_back(tensor);
    request->tensors.push_back(with_deferred_release(std::move(tensor)));
    options.push_back(std::move(chosen));
  }
  promise<std::vector<buffer>> result;
  request->finish = [result, options = std::move(options)](
                        engine_core& core, std::vector<view> views, pin_results pins) {
    auto buffers = make_buffers(core, views, options, pins);
    // From the result on, only the buffers hold the memory.
    views.clear();
    pins.clear();
    result.set(std::move(buffers));
  };
  for (const auto& [stream, views] : std::exchange(by_stream, {}))
    request->streams.push_back(work_queued_on({stream}, views));
  request->give_up = [result](const error& reason) { result.set(unexpected{reason}); };
  tell(registration, std::move(request));
  return result.get_future();
}

} // namespace shardwire
