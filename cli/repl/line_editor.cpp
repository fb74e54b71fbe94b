#include "shardwire/cli/repl/line_editor.hpp"

#include <histedit.h>
#include <poll.h>
#include <unistd.h>

#include <clocale>
#include <cwchar>
#include <iostream>
#include <mutex>

#include "shardwire/cli/console.hpp"
#include "shardwire/runtime/mesh/mesh_record.hpp"

namespace shardwire::repl {

struct line_editor::state {
  completer complete;
  EditLine* editor = nullptr;
  History* past = ::history_init();
  std::filesystem::path history_file = state_folder() / "history";
  std::string prompt;
  std::mutex mutex;
  std::string unsaid;
  bool is_prompting = false;
};

namespace {

line_editor::state& state_of(EditLine* editor) {
  line_editor::state* own = nullptr;
  ::el_get(editor, EL_CLIENTDATA, &own);
  return *own;
}

char* prompt_of(EditLine* editor) {
  return state_of(editor).prompt.data();
}

/// libedit's own would sit in `read` through Ctrl-C and through the ranks' output.
int next_key(EditLine* editor, wchar_t* key) {
  auto& own = state_of(editor);
  for (std::mbstate_t decoding{}; check_interrupt();) {
    if (std::lock_guard lock{own.mutex}; !own.unsaid.empty()) {
      std::cout << "\r\033[K" << std::exchange(own.unsaid, {}) << std::flush;
      ::el_set(editor, EL_REFRESH);
    }
    pollfd input{STDIN_FILENO, POLLIN, 0};
    char byte = 0;
    if (::poll(&input, 1, 50) <= 0)
      continue;
    if (::read(STDIN_FILENO, &byte, 1) <= 0)
      return 0;
    auto used = std::mbrtowc(key, &byte, 1, &decoding);
    if (used <= 1)
      return 1;
    if (used == static_cast<size_t>(-1))
      decoding = {};
  }
  return 0;
}

unsigned char on_tab(EditLine* editor, int) {
  const auto* info = ::el_line(editor);
  std::string line{info->buffer, info->cursor};
  auto word = line.substr(line.find_last_of(' ') + 1);
  auto choices = state_of(editor).complete(line);
  std::erase_if(choices, [&](const auto& one) { return !one.starts_with(word); });
  if (choices.empty())
    return CC_ERROR;
  auto common = choices.front();
  for (const auto& one : choices)
    common.erase(std::mismatch(common.begin(), common.end(), one.begin(), one.end()).first,
                 common.end());
  if (choices.size() == 1 && !common.ends_with('.') && !common.ends_with('='))
    common += ' ';
  if (common != word) {
    ::el_insertstr(editor, common.substr(word.size()).c_str());
    return CC_REFRESH;
  }
  std::cout << '\n';
  for (const auto& one : choices)
    std::cout << printable(one) << "  ";
  std::cout << std::endl;
  return CC_REDISPLAY;
}

} // namespace

line_editor::line_editor(completer complete) : state_(new state{std::move(complete)}) {
  std::setlocale(LC_CTYPE, "");
  if (MB_CUR_MAX == 1)
    std::setlocale(LC_CTYPE, "C.UTF-8");
  auto* editor = state_->editor = ::el_init("shardwire", stdin, stdout, stderr);
  HistEvent event;
  ::history(state_->past, &event, H_SETSIZE, 1000);
  ::history(state_->past, &event, H_SETUNIQUE, 1);
  ::history(state_->past, &event, H_LOAD, state_->history_file.c_str());
  ::el_set(editor, EL_CLIENTDATA, state_.get());
  ::el_set(editor, EL_EDITOR, "emacs");
  ::el_set(editor, EL_PROMPT, prompt_of);
  ::el_set(editor, EL_HIST, ::history, state_->past);
  ::el_set(editor, EL_GETCFN, next_key);
  ::el_set(editor, EL_ADDFN, "complete", "Complete a word", on_tab);
  for (auto [key, function] : {std::pair{"^I", "complete"},
                               {"^R", "em-inc-search-prev"},
                               {"^W", "ed-delete-prev-word"},
                               {"\\e[3~", "ed-delete-next-char"}})
    ::el_set(editor, EL_BIND, key, function, nullptr);
  ::el_source(editor, nullptr);
}

line_editor::~line_editor() {
  ::el_end(state_->editor);
  ::history_end(state_->past);
}

std::optional<std::string> line_editor::read(const std::string& prompt) {
  auto set_prompting = [this](bool is_prompting) {
    std::lock_guard lock{state_->mutex};
    state_->is_prompting = is_prompting;
    std::cout << std::exchange(state_->unsaid, {}) << std::flush;
  };
  state_->prompt = prompt;
  ::el_resize(state_->editor);
  int count = 0;
  set_prompting(true);
  const char* typed = ::el_gets(state_->editor, &count);
  set_prompting(false);
  if (typed == nullptr || count <= 0) {
    std::cout << std::endl;
    return !check_interrupt() && resume_after_interrupt() ? std::optional{std::string{}}
                                                          : std::nullopt;
  }
  std::string line{typed, std::string_view{typed}.find_last_not_of("\r\n") + 1};
  if (!line.empty()) {
    HistEvent event;
    std::error_code ignored;
    std::filesystem::create_directories(state_->history_file.parent_path(), ignored);
    ::history(state_->past, &event, H_ENTER, line.c_str());
    ::history(state_->past, &event, H_SAVE, state_->history_file.c_str());
  }
  return line;
}

void line_editor::say(const std::string& line) {
  std::lock_guard lock{state_->mutex};
  if (state_->is_prompting)
    state_->unsaid += line + '\n';
  else
    std::cout << line + '\n' << std::flush;
}

} // namespace shardwire::repl
