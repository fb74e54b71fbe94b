#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardwire::repl {

/// A prompt with editing, history and completion.
class line_editor {
public:
  /// Gives what the last word of `line` could be, whole.
  using completer = std::function<std::vector<std::string>(const std::string& line)>;

  explicit line_editor(completer complete);
  ~line_editor();

  /// Nothing at the end of input. Ctrl-C gives an empty line.
  std::optional<std::string> read(const std::string& prompt);

  /// From any thread. At the prompt, the line goes above what is being typed.
  void say(const std::string& line);

  struct state;

private:
  std::unique_ptr<state> state_;
};

} // namespace shardwire::repl
