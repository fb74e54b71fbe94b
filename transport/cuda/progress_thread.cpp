#include "shardwire/transport/cuda/progress_thread.hpp"

#include <list>
#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/digest_kernel.hpp"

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

expected<kernel_set> load_kernels(context home) {
  entered in{home};
  SHARDWIRE_CHECK(in.status);
  SHARDWIRE_TRY(mailbox, pin_now(home, sizeof(uint64_t)));
  SHARDWIRE_TRY(table, pin_now(home, sizeof(digest_table)));
  SHARDWIRE_TRY(words, pin_now(home, overflow_words::bytes));
  kernel_set made{.mailbox = mailbox,
                  .digest_table = table,
                  .overflows = std::make_shared<overflow_words>(words)};
  CUmodule module = nullptr;
  SHARDWIRE_CHECK(check(api().cuModuleLoadData(&module, kernel_text), "load its kernels"));
  for (auto [kernel, name] : {std::pair{&made.copy, "shardwire_copy"},
                              {&made.atomic, "shardwire_atomic"},
                              {&made.digest, "shardwire_digest"},
                              {&made.quantise, "shardwire_quantise"}})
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

overflow_words::overflow_words(pinned_memory memory) : memory_(std::move(memory)) {
  for (size_t i = 0; i < bytes / sizeof(double); ++i)
    free_.push_back(memory_.host.data<double>() + i);
}

std::shared_ptr<double> overflow_words::take() {
  auto* word = free_.back();
  free_.pop_back();
  *word = 0;
  return {word, [this](double* ended) { free_.push_back(ended); }};
}

uint64_t overflow_words::on_device(const double* word) const {
  return to_pointer(memory_.on_device) + (word - memory_.host.data<double>()) * sizeof(double);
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
    promise<kernel_set> loaded;
    kernels_ = loaded.get_future();
    closing_thread().post([loaded, home = home_] { loaded.set(load_kernels(home)); });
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

expected<void> launch(CUfunction kernel, CUstream on, unsigned blocks, unsigned threads,
                      void* argument) {
  return check(api().cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, on, &argument, nullptr),
               "launch a kernel");
}

} // namespace shardwire::cuda
