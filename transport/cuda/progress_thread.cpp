#include "shardwire/transport/cuda/progress_thread.hpp"

#include <list>
#include <map>

#include "shardwire/base/fail.hpp"

namespace shardwire::cuda {
namespace {

using namespace std::chrono_literals;
using step_list = std::list<std::function<progress()>>;

// The text is longer than the 64 kB that the standard promises. GCC and Clang have no such limit.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverlength-strings"
constexpr const char* kernel_text =
#include "kernels.inc"
    ;
#pragma GCC diagnostic pop

/// The process's one thread for all GPUs. It starts with the first step, and sleeps when it has
/// none.
class progress_thread {
public:
  void add(std::function<progress()> step) {
    std::lock_guard lock{mutex_};
    if (!is_started_)
      std::thread{[this] { run(); }}.detach();
    is_started_ = true;
    added_.push_back(std::move(step));
    changed_.notify_one();
  }

private:
  [[noreturn]] void run() {
    pthread_setname_np(pthread_self(), "shardwire.gpu");
    detail::forbid_waiting_on_this_thread();
    step_list steps;
    for (auto last_progress = std::chrono::steady_clock::now();;) {
      // It spins for short work, and otherwise adds a sixteenth to the wait.
      auto pause = std::min<duration>((std::chrono::steady_clock::now() - last_progress) / 16, 1ms);
      bool has_moved = take_added(steps, pause < 50us ? 0us : pause);
      steps.remove_if([&](const auto& step) {
        auto made = step();
        has_moved = has_moved || made != progress::none;
        return made == progress::done;
      });
      if (has_moved)
        last_progress = std::chrono::steady_clock::now();
      else
        std::this_thread::yield();
    }
  }

  bool take_added(step_list& steps, duration pause) {
    std::unique_lock lock{mutex_};
    auto has_news = [this] { return !added_.empty(); };
    if (steps.empty())
      changed_.wait(lock, has_news);
    else if (pause > duration{})
      changed_.wait_for(lock, pause, has_news);
    bool has_taken = has_news();
    steps.splice(steps.end(), added_);
    return has_taken;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  step_list added_;
  bool is_started_ = false;
};

expected<kernel_set> load_now(context home) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  SHARDWIRE_TRY(tables, pin_now(home, kernel_set::table_count * kernel_set::table_bytes));
  kernel_set made{.tables = tables};
  CUmodule module = nullptr;
  SHARDWIRE_CHECK(check(api().cuModuleLoadData(&module, kernel_text), "load its kernels"));
  for (auto [kernel, name] : {std::pair{&made.copy, "shardwire_copy"},
                              {&made.atomic, "shardwire_atomic"},
                              {&made.digest, "shardwire_digest"},
                              {&made.quantise, "shardwire_quantise"},
                              {&made.compare, "shardwire_compare"},
                              {&made.patch, "shardwire_patch"}})
    SHARDWIRE_CHECK(check(api().cuModuleGetFunction(kernel, module, name), "load a kernel"));
  return made;
}

} // namespace

void keep_stepping(std::function<progress()> step) {
  static auto* only = new progress_thread;
  try {
    only->add(std::move(step));
  } catch (const std::system_error&) {
    // Out of threads. The step is dropped before it has begun, which fails its promise.
  }
}

expected<stream_event> stream_event::at_end_of(CUstream stream, context home) {
  CUevent event = nullptr;
  SHARDWIRE_CHECK(check(api().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event"));
  stream_event made;
  made.home_ = home;
  made.stream_ = stream;
  made.event_ = {event, [home](CUevent ended) {
                   if (entered in{home}; in.status)
                     api().cuEventDestroy(ended);
                 }};
  SHARDWIRE_CHECK(check(api().cuEventRecord(event, stream), "record an event"));
  return made;
}

expected<bool> stream_event::has_passed() const {
  entered in{home_};
  SHARDWIRE_CHECK(in.status);
  auto state = api().cuEventQuery(event_.get());
  if (state == CUDA_ERROR_NOT_READY)
    return false;
  if (state != CUDA_SUCCESS) // It returns at once if the context has died, as is likely.
    api().cuStreamSynchronize(stream_);
  return check(state, "finish its work").map([] { return true; });
}

expected<context_state*> context_state::of(context home) {
  // By id, since a new context may have the address of one that was destroyed.
  static auto* all = new std::map<unsigned long long, context_state>;
  static auto* mutex = new std::mutex;
  unsigned long long id = 0;
  SHARDWIRE_CHECK(check(api().cuCtxGetId(home, &id), "identify a context"));
  std::lock_guard lock{*mutex};
  auto [entry, is_new] = all->try_emplace(id);
  if (is_new)
    entry->second.home_ = home;
  return &entry->second;
}

future<kernel_set> context_state::kernels() {
  std::lock_guard lock{mutex_};
  if (!kernels_ || (kernels_->done() && !kernels_->get())) {
    entered in{home_};
    auto device = in.status.and_then(current_device);
    if (!device)
      return future<kernel_set>::of(unexpected{device.error()});
    promise<kernel_set> loaded;
    kernels_ = loaded.get_future();
    loading_thread(*device).post([loaded, home = home_] { loaded.set(load_now(home)); });
  }
  return *kernels_;
}

expected<CUstream> context_state::stream(size_t lane) {
  if (CUstream made = nullptr; streams_[lane] == nullptr) {
    SHARDWIRE_CHECK(check(api().cuStreamCreate(&made, CU_STREAM_NON_BLOCKING), "make a stream"));
    streams_[lane] = made;
  }
  return streams_[lane];
}

std::shared_ptr<const launch_table> context_state::take_table(const kernel_set& loaded) {
  auto* flag = std::find(is_table_taken_.begin(), is_table_taken_.end(), false);
  if (flag == is_table_taken_.end())
    return nullptr;
  *flag = true;
  auto offset = (flag - is_table_taken_.begin()) * kernel_set::table_bytes;
  return {new launch_table{loaded, loaded.tables.host.base + offset,
                           to_pointer(loaded.tables.on_device + offset)},
          [flag](const launch_table* ended) {
            *flag = false;
            delete ended;
          }};
}

} // namespace shardwire::cuda
