#include <sys/prctl.h>
#include <sys/resource.h>

#include "support/expect.hpp"
#include "transport/agent.hpp"

namespace {

using namespace shardwire;

void restrict_process(const json& wishes) {
  if (int64_t bytes = wishes["memlock"]; bytes >= 0) {
    rlimit limit{static_cast<rlim_t>(bytes), static_cast<rlim_t>(bytes)};
    ::setrlimit(RLIMIT_MEMLOCK, &limit);
  }
  constexpr uid_t nobody = 65534;
  // Changing user also forbids tracing, which a program started as that user would allow.
  if (wishes["unprivileged"] &&
      (::setgid(nobody) != 0 || ::setuid(nobody) != 0 || ::prctl(PR_SET_DUMPABLE, 1) != 0))
    throw std::runtime_error{"cannot give up root"};
}

} // namespace

int main() try {
  auto first = test::receive_json(STDIN_FILENO);
  restrict_process(first);
  settings options{.token = first["token"]};
  for (const auto& [key, value] : first["settings"].items())
    test::must(options.set(key, value.get<std::string>()));
  auto own = test::must(engine::start(options));
  test::agent_state state{*own};
  test::send_json(STDIN_FILENO, true);
  for (json command; !(command = test::receive_json(STDIN_FILENO)).is_null();) {
    try {
      test::send_json(STDIN_FILENO, state.run(command));
    } catch (const std::runtime_error& problem) {
      test::send_json(STDIN_FILENO, {{"thrown", problem.what()}});
    }
  }
} catch (const std::exception& problem) {
  std::cerr << "agent: " << problem.what() << '\n';
  return 1;
}
