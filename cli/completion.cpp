#include "shardwire/cli/completion.hpp"

#include <iostream>
#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/settings.hpp"
#include "shardwire/runtime/mesh/mesh_record.hpp"

namespace shardwire {
namespace {

// COMP_WORDS is also split at "=" and ":", so the script splits the line itself. The "x" keeps an
// empty last word. Bash replaces only $2, the end of that word, so the rest is cut from the
// answers.
constexpr std::string_view bash_script = R"script(# Completes shardwire's command line in bash.
_shardwire() {
  local words answer IFS=$' \t\n'
  read -d '' -a words <<<"${COMP_LINE:0:COMP_POINT}x"
  words[-1]=${words[-1]%x}
  mapfile -t answer < <("${1/#\~/$HOME}" __complete "${words[@]:1}" 2>/dev/null)
  if [[ ${answer[0]-} != words ]]; then
    compopt -o default
    return
  fi
  answer=("${answer[@]:1}")
  answer=("${answer[@]%%$'\t'*}")
  COMPREPLY=("${answer[@]#"${words[-1]%"$2"}"}")
  [[ ${COMPREPLY[0]-} != *= ]] || compopt -o nospace
}
complete -F _shardwire shardwire
)script";

// The last line lets it work both as a file in $fpath and when it is sourced.
constexpr std::string_view zsh_script = R"script(#compdef shardwire
_shardwire() {
  local -a answer keys typed=("${(@Q)words[1,CURRENT-1]}" "$PREFIX")
  answer=(${(f)"$("${typed[1]/#\~/$HOME}" __complete "${(@)typed[2,-1]}" 2>/dev/null)"})
  if [[ $answer[1] != words ]]; then
    compset -P 1 '--*='
    _files
    return
  fi
  answer=("${(@)answer[2,-1]/$'\t'/:}")
  keys=(${(M)answer:#*=})
  answer=(${answer:#*=})
  _describe shardwire answer -- keys -S ''
}
if [[ $funcstack[1] == _shardwire ]]; then _shardwire; else compdef _shardwire shardwire; fi
)script";

// Fish completes files by itself whenever the condition fails.
constexpr std::string_view fish_script = R"script(# Completes shardwire's command line in fish.
function __shardwire_has_words
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    set -e words[1]
    command -q $program; or return
    set -g __shardwire_answer (command $program __complete $words "$word" 2>/dev/null)
    test "$__shardwire_answer[1]" = words; and set -e __shardwire_answer[1]
end
complete -c shardwire -n __shardwire_has_words -f -a '(string join \n -- $__shardwire_answer)'
)script";

constexpr std::pair<std::string_view, std::string_view> scripts[]{
    {"bash", bash_script}, {"zsh", zsh_script}, {"fish", fish_script}};

constexpr const char* complete_files = "files\n";

/// Each with its description, if it has one.
using candidate_map = std::map<std::string, std::string>;

std::string answer_with(const candidate_map& candidates, const std::string& typed) {
  std::string answer = "words\n";
  for (const auto& [word, description] : candidates)
    if (word.starts_with(typed))
      answer += fmt::format("{}{}{}\n", word, description.empty() ? "" : "\t", description);
  return answer;
}

/// `prefix` is the start of the word before the value, such as "--transport=".
std::string complete_value(const option_outline& option, const std::string& prefix,
                           const std::string& typed) {
  auto values = option.choices;
  if (option.names.front() == mesh_argument)
    values = mesh_files::names();
  else if (option.value == setting_value)
    for (const auto& [key, value] : settings{}.describe())
      values.push_back(key + "=");
  else if (values.empty())
    return complete_files;
  // After a key's "=" comes its value, which may be a path.
  if (typed.find('=', prefix.size()) != std::string::npos)
    return complete_files;
  candidate_map candidates;
  for (const auto& one : values)
    candidates.try_emplace(prefix + one);
  return answer_with(candidates, typed);
}

std::string complete_flag(const command_outline& command, const std::string& typed) {
  if (auto equals = typed.find('='); equals != std::string::npos) {
    const auto* flag = command.find_flag(typed.substr(0, equals));
    return flag != nullptr ? complete_value(*flag, typed.substr(0, equals + 1), typed)
                           : complete_files;
  }
  candidate_map candidates;
  for (const auto& one : command.flags)
    candidates[one.names.back()] = one.description.substr(0, one.description.find(". "));
  return answer_with(candidates, typed);
}

} // namespace

std::vector<std::string> completion_shells() {
  std::vector<std::string> names;
  for (const auto& [name, script] : scripts)
    names.emplace_back(name);
  return names;
}

expected<void> print_completion_script(const std::string& shell) {
  for (const auto& [name, script] : scripts)
    if (name == shell) {
      std::cout << script;
      return {};
    }
  return fail(errc::invalid_argument, "{}; name {}, as in `shardwire completion bash`",
              shell.empty() ? "no shell is named" : "there is no completion for '" + shell + "'",
              alternatives(completion_shells()));
}

std::string completions(const command_outline& program, std::span<const std::string> words) {
  const auto* command = &program;
  const option_outline* awaits_value = nullptr;
  size_t arguments = 0;
  for (const auto& word : words.first(words.empty() ? 0 : words.size() - 1)) {
    if (std::exchange(awaits_value, nullptr) != nullptr)
      continue;
    if (word == "--")
      return complete_files;
    if (const auto* flag = command->find_flag(word))
      awaits_value = flag->value.empty() ? nullptr : flag;
    else if (const auto* inner = command->find_command(word))
      command = inner;
    else if (!word.starts_with('-'))
      ++arguments;
  }
  auto typed = words.empty() ? "" : words.back();
  if (awaits_value != nullptr)
    return complete_value(*awaits_value, "", typed);
  if (!typed.starts_with('-') && arguments < command->arguments.size())
    return complete_value(command->arguments[arguments], "", typed);
  if (typed.starts_with('-') || command->commands.empty())
    return complete_flag(*command, typed);
  candidate_map candidates;
  for (const auto& one : command->commands)
    candidates[one.name] = one.summary;
  return answer_with(candidates, typed);
}

} // namespace shardwire
