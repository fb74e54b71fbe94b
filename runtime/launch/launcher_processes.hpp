#pragma once

#include <list>

#include "shardwire/base/system/line_reader.hpp"
#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/runtime/launch/launch_plan.hpp"

namespace shardwire {

/// The local commands that start a mesh's keepers. They belong to one thread, and unless detached
/// get SIGTERM when it ends.
class launcher_processes {
public:
  /// `say` gets what they write, but for greetings.
  explicit launcher_processes(line_reader::line_handler say) : say_(std::move(say)) {}

  expected<void> start(const launcher_spec& spec, bool is_detached);

  /// Waits up to 20 ms for output or an end, or up to a second while `wake` stays unreadable.
  void read_output(int wake = -1);

  std::vector<keeper_greeting> take_greetings() { return std::exchange(greetings_, {}); }

  /// The first that has ended, with its last words.
  expected<void> check() const;
  bool are_gone() const;

  /// A keeper ends when its input does.
  void hang_up();
  void signal(int number) const;

private:
  struct child {
    std::string name;
    pid_t pid = 0;
    unique_fd input;
    unique_fd output;
    line_reader reader;
    std::string last_words;
    std::optional<int> status;
  };

  void read(child& one);

  line_reader::line_handler say_;
  std::list<child> all_;
  std::vector<keeper_greeting> greetings_;
};

} // namespace shardwire
