// The other end of `remote`.

#include <fcntl.h>
#include <sys/mman.h>

#include <fmt/ranges.h>

#include "services/sync/remote.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

using clock = std::chrono::steady_clock;

class player {
public:
  json run(const json& command) {
    std::string action = command["do"];
    if (action == "start") {
      settings options;
      for (const auto& [key, value] : command["settings"].items())
        must(options.set(key, value.get<std::string>()));
      node_ = start_node(options);
    } else if (action == "train") {
      trainer_.emplace(node_, command["mode"], command["part"],
                       publisher_options{.name = command["name"]});
      return trainer_->out.handle().to_bytes();
    } else if (action == "step") {
      trainer_->step(command["version"], command.value("value", command["version"]));
    } else if (action == "generate") {
      std::vector<publisher_handle> sources;
      for (const auto& bytes : command["sources"])
        sources.push_back(must(publisher_handle::from_bytes(bytes.get<std::string>())));
      generator_.emplace(node_, sources, command["part"]);
    } else if (action == "pull") {
      return must(generator_->in.pull().get());
    } else if (action == "keep_training") {
      in_background([this, command] { keep_training(command["steps"], command["rank"]); });
    } else if (action == "keep_pulling") {
      in_background([this, command] { keep_pulling(command["staged"]); });
    } else if (action == "report") {
      std::lock_guard lock{mutex_};
      return {{"done", done_.load()},
              {"received", node_->statistics().bytes_by_transport["tcp"]},
              {"problems", problems_},
              {"longest_hold_ms", longest_hold_.load() / 1ms},
              {"revoked", trainer_ ? trainer_->status().revoked_leases : 0}};
    }
    return true;
  }

private:
  void note(const std::string& problem) {
    std::lock_guard lock{mutex_};
    problems_.push_back(problem);
  }

  void in_background(std::function<void()> work) {
    std::thread{[this, work = std::move(work)] {
      try {
        work();
      } catch (const std::exception& problem) {
        note(problem.what());
      }
    }}.detach();
  }

  /// Two ranks that stumble at random, and that only `most_drift` keeps together. `file` has the
  /// step of each.
  void keep_training(const std::string& file, int rank) {
    constexpr int64_t most_drift = 20;
    unique_fd shared{::open(file.c_str(), O_RDWR)};
    auto* steps = static_cast<std::atomic<int64_t>*>(
        ::mmap(nullptr, 16, PROT_READ | PROT_WRITE, MAP_SHARED, shared.get(), 0));
    std::mt19937_64 random(rank);
    for (int64_t step = 1;; done_ = steps[rank] = step++) {
      while (step > steps[1 - rank] + most_drift || pick(random, 0, 19) == 0)
        std::this_thread::sleep_for(1ms);
      auto started = clock::now();
      must(trainer_->out.retract().get());
      longest_hold_ = std::max(longest_hold_.load(), clock::now() - started);
      trainer_->step(step);
    }
  }

  void keep_pulling(bool is_staged) {
    const auto& in = generator_->in;
    for (int64_t last = 0;;) {
      if (is_staged) {
        must(in.stage().get());
        check(last, "staging");
      }
      auto version = must((is_staged ? in.commit() : in.pull()).get());
      check(version, "the pull");
      if (version < last)
        note(fmt::format("version {} came after {}", version, last));
      done_ += std::exchange(last, version) != version ? 1 : 0;
    }
  }

  void check(int64_t version, std::string_view after) {
    if (auto found = values_in(generator_->tensors); found != std::set{version})
      note(fmt::format("after {}, version {} had the values {}", after, version, found));
  }

  node_ptr node_;
  std::optional<trainer> trainer_;
  std::optional<generator> generator_;
  std::atomic<int64_t> done_ = 0;
  std::atomic<duration> longest_hold_{};
  std::mutex mutex_;
  std::vector<std::string> problems_;
};

} // namespace
} // namespace shardwire::test

int main() try {
  using namespace shardwire;
  test::player own;
  for (json command; !(command = test::receive_json(STDIN_FILENO)).is_null();) {
    try {
      test::send_json(STDIN_FILENO, own.run(command));
    } catch (const std::runtime_error& problem) {
      test::send_json(STDIN_FILENO, {{"thrown", problem.what()}});
    }
  }
  std::_Exit(0);
} catch (const std::exception& problem) {
  std::cerr << "sync_peer: " << problem.what() << '\n';
  return 1;
}
