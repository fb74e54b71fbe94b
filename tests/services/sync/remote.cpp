#include "services/sync/remote.hpp"

#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>

#include "transport/agent.hpp"

namespace shardwire::test {

remote::remote(const settings& options) {
  int ends[2];
  EXPECT_EQ(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
  socket_.reset(ends[0]);
  unique_fd theirs{ends[1]};
  process_ =
      must(process_group::launch({{.arguments = {SHARDWIRE_TEST_PEER}, .input = ends[1]}}, {}));
  theirs.reset();
  call("start", {{"settings", options.describe()}});
}

publisher_handle remote::train(publish_mode mode, const part& own, const std::string& name) {
  return must(publisher_handle::from_bytes(
      call("train", {{"mode", mode}, {"part", own}, {"name", name}}).get<std::string>()));
}

void remote::generate(const std::vector<publisher_handle>& sources, const part& own) {
  json command{{"part", own}};
  for (const auto& one : sources)
    command["sources"].push_back(one.to_bytes());
  call("generate", command);
}

json remote::call(const std::string& action, json command) {
  command["do"] = action;
  send_json(socket_.get(), command);
  auto reply = receive_json(socket_.get());
  if (reply.is_null())
    throw std::runtime_error{"the peer has gone"};
  if (reply.contains("thrown"))
    throw std::runtime_error{reply["thrown"].get<std::string>()};
  return reply;
}

void remote::freeze() {
  ::kill(process_->pid(0), SIGSTOP);
  siginfo_t stopped{};
  ::waitid(P_PID, process_->pid(0), &stopped, WSTOPPED);
}

void remote::resume() {
  ::kill(process_->pid(0), SIGCONT);
}

void remote::kill() {
  process_.reset();
}

} // namespace shardwire::test
