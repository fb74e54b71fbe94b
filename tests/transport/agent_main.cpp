#include "support/expect.hpp"
#include "transport/agent.hpp"

int main() try {
  using namespace shardwire;
  auto first = test::receive_json(STDIN_FILENO);
  auto own = test::must(engine::start(
      {.listen = first["listen"], .token = first["token"], .transport = first["transport"]}));
  test::agent_state state{*own};
  test::send_json(STDIN_FILENO, true);
  for (json command; !(command = test::receive_json(STDIN_FILENO)).is_null();)
    test::send_json(STDIN_FILENO, state.run(command));
} catch (const std::exception& problem) {
  std::cerr << "agent: " << problem.what() << '\n';
  return 1;
}
