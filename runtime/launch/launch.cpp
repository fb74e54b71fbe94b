#include "shardwire/runtime/mesh/launch.hpp"

#include <sys/eventfd.h>

#include <csignal>

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/keeper/stored_logs.hpp"
#include "shardwire/runtime/launch/launcher_processes.hpp"
#include "shardwire/runtime/launch/output_follower.hpp"
#include "shardwire/runtime/launch/slurm_request.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"
#include "shardwire/runtime/mesh/mesh_names.hpp"

namespace shardwire {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

/// One mesh that this runtime started, and the thread that sees it through.
class launched_mesh final : public mesh_host::component {
public:
  launched_mesh(mesh_host& host, launch_plan plan, launch_options options)
      : host_(host),
        plan_(std::move(plan)),
        options_(std::move(options)),
        output_(host.calls, options_.on_output, options_.fold),
        launchers_([this](std::string text) {
          output_.add({-1, true, std::move(text)});
        }) {}

  ~launched_mesh() override { finish_closing(); }

  void begin() {
    thread_ = std::thread{[this] { run(); }};
  }

  void interrupt(const error& reason) {
    std::lock_guard lock{mutex_};
    interruption_ = interruption_.value_or(reason);
    wake();
  }

  void begin_closing() override { interrupt({errc::cancelled, "the runtime has ended"}); }

  void finish_closing() override {
    if (thread_.joinable())
      thread_.join();
  }

  bool is_over() const override { return is_over_; }

  const promise<proc_mesh> result;

private:
  void wake() const { ::eventfd_write(wake_->get(), 1); }

  expected<void> read_output() {
    launchers_.read_output(wake_->get());
    eventfd_t count = 0;
    ::eventfd_read(wake_->get(), &count);
    std::lock_guard lock{mutex_};
    return interruption_ ? unexpected{*interruption_} : expected<void>{};
  }

  template <class T>
  expected<T> wait(const future<T>& pending) {
    pending.on_done([wake = wake_](const auto&) { ::eventfd_write(wake->get(), 1); });
    while (!pending.done())
      SHARDWIRE_CHECK(read_output());
    return pending.get();
  }

  expected<void> ask_keepers(const std::string& endpoint, const json& arguments) {
    std::vector<future<json>> pending;
    pending.reserve(plan_.job.record.keepers.size());
    for (const auto& keeper : plan_.job.record.keepers)
      pending.push_back(host_.calls->ask(keeper, keeper_service, endpoint, arguments));
    return wait(gather(pending)).and_then(&call_results::check);
  }

  expected<void> await_greetings() {
    auto& keepers = plan_.job.record.keepers;
    std::optional<clock::time_point> since;
    while (greeted_ < keepers.size()) {
      if (!since && (options_.on != launcher::slurm || greeted_ > 0))
        since = clock::now();
      SHARDWIRE_CHECK(read_output());
      for (const auto& [index, address, port, host] : launchers_.take_greetings()) {
        if (index < 0 || index >= std::ssize(keepers) || keepers[index].incarnation != 0)
          return fail(errc::invalid_argument,
                      "the launcher did not start exactly one task on each host; remove any "
                      "launcher argument that changes the number of tasks");
        keepers[index] = address;
        plan_.job.record.hosts[index] = host;
        plan_.job.torch_port = index == 0 && options_.torch_env ? port : plan_.job.torch_port;
        ++greeted_;
      }
      SHARDWIRE_CHECK(launchers_.check());
      if (since && greeted_ < keepers.size() && clock::now() - *since > options_.start_timeout)
        return fail(errc::deadline,
                    "{} did not answer within {:g} s; check that it is up, or allow more time",
                    silent_host(), std::chrono::duration<double>{options_.start_timeout}.count());
    }
    return {};
  }

  std::string silent_host() const {
    const auto& keepers = plan_.job.record.keepers;
    size_t index = std::find(keepers.begin(), keepers.end(), peer_id{}) - keepers.begin();
    return options_.hosts.empty() ? fmt::format("host {}", index) : options_.hosts[index];
  }

  expected<void> store_name() const {
    const auto& job = plan_.job;
    SHARDWIRE_CHECK(mesh_files::store(job.record));
    auto folder = std::filesystem::path{job.directory} / job.log_folder;
    return stored_logs::store_index({job.record, job.log_folder.empty() ? "" : folder.string()});
  }

  expected<proc_mesh> start() {
    const auto& record = plan_.job.record;
    if (!record.name.empty())
      SHARDWIRE_CHECK(wait(free_name(host_.calls, record.name)));
    if (options_.on == launcher::slurm) {
      auto& srun = plan_.launchers.front().arguments;
      auto resources = slurm_resources(record, options_.launcher_arguments);
      srun.insert(srun.begin() + 1, resources.begin(), resources.end());
    }
    for (const auto& spec : plan_.launchers)
      SHARDWIRE_CHECK(launchers_.start(spec, options_.detach));
    SHARDWIRE_CHECK(await_greetings());
    if (!record.name.empty())
      SHARDWIRE_CHECK(store_name());
    output_.follow(record.keepers, 0);
    SHARDWIRE_CHECK(ask_keepers("start", plan_.job));
    auto procs = mesh_access::whole(host_.directory_of(record));
    SHARDWIRE_CHECK(
        wait(options_.wait_for_join ? procs.ready(options_.start_timeout) : procs.refresh()));
    if (options_.detach)
      SHARDWIRE_CHECK(ask_keepers("release", json::object()));
    return procs;
  }

  bool await_launchers(duration patience) {
    for (auto deadline = clock::now() + patience;
         !launchers_.are_gone() && clock::now() < deadline;)
      launchers_.read_output();
    return launchers_.are_gone();
  }

  void end_mesh() {
    launchers_.hang_up();
    // One that waits in a queue or for a host reads no input.
    if (greeted_ < plan_.job.record.keepers.size() || !await_launchers(4s))
      launchers_.signal(SIGTERM);
    if (!await_launchers(1s))
      launchers_.signal(SIGKILL);
    await_launchers(1s);
    if (!options_.name.empty())
      mesh_files::remove(plan_.job.record);
  }

  void run() {
    auto started = start();
    if (started)
      result.set(started);
    bool is_detached = started && options_.detach;
    while (started && (is_detached ? !output_.is_over() : !launchers_.are_gone()) &&
           read_output()) {
    }
    if (!is_detached)
      end_mesh();
    // The last output may come a moment after its keeper has gone.
    for (int i = 0; i < 100 && !is_detached && !output_.is_over(); ++i)
      std::this_thread::sleep_for(5ms);
    if (started && wait(output_.drain()))
      mesh_access::directory(*started)->output_ended.set({});
    output_.finish_closing();
    result.set(started);
    is_over_ = true;
  }

  mesh_host& host_;
  launch_plan plan_;
  launch_options options_;
  output_follower output_;
  launcher_processes launchers_;
  size_t greeted_ = 0;
  std::shared_ptr<unique_fd> wake_ =
      std::make_shared<unique_fd>(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  std::mutex mutex_;
  std::optional<error> interruption_;
  std::atomic<bool> is_over_ = false;
  std::thread thread_;
};

expected<future<proc_mesh>> begin_launch(const runtime_ref& runtime, std::string_view mesh,
                                         launch_options options) try {
  SHARDWIRE_TRY(host, runtime.meshes());
  SHARDWIRE_TRY(plan, plan_launch(mesh, options, host->options));
  auto launched = std::make_shared<launched_mesh>(*host, std::move(plan), std::move(options));
  launched->result.on_cancel([weak = std::weak_ptr{launched}](const error& reason) {
    if (auto live = weak.lock())
      live->interrupt(reason);
  });
  launched->begin();
  if (!host->keep(launched))
    launched->begin_closing();
  return launched->result.get_future();
} catch (const std::system_error& problem) {
  return fail(errc::limit, "cannot launch: {}; check `ulimit -u`", problem.what());
}

} // namespace

future<proc_mesh> spawn_procs(const runtime_ref& runtime, std::string_view mesh,
                              launch_options options) {
  auto begun = begin_launch(runtime, mesh, std::move(options));
  return begun ? *begun : failed_future<proc_mesh>(begun.error());
}

} // namespace shardwire
