#include "transport/agent.hpp"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>

#include "cuda/gpu_memory.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

// CBOR carries any bytes in a string.
handle handle_in(const json& value) {
  return must(handle::from_bytes(value.get<std::string>()));
}

} // namespace

view allocate(memory_kind kind, dtype type, const dims& shape) {
  if (kind >= memory_kind::gpu)
    return kind == memory_kind::gpu ? allocate_classic(type, shape)
                                    : allocate_mapped(type, shape, kind == memory_kind::gpu_mapped);
  return must(kind == memory_kind::shareable ? allocate_shareable(type, shape)
                                             : view::allocate(type, shape));
}

int64_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {});
}

int64_t pinned_bytes() {
  std::ifstream status{"/proc/self/status"};
  std::string word;
  while (status >> word && word != "VmPin:") {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

void send_json(int socket, const json& value) {
  auto bytes = json::to_cbor(value);
  uint64_t size = bytes.size();
  if (::send(socket, &size, sizeof size, MSG_NOSIGNAL) != sizeof size ||
      ::send(socket, bytes.data(), size, MSG_NOSIGNAL) != std::ssize(bytes))
    throw std::runtime_error{"the other process has gone"};
}

json receive_json(int socket) {
  uint64_t size = 0;
  if (::recv(socket, &size, sizeof size, MSG_WAITALL) != sizeof size)
    return {};
  std::string bytes(size, '\0');
  ::recv(socket, bytes.data(), size, MSG_WAITALL);
  return json::from_cbor(bytes);
}

json agent_state::run(const json& command) {
  const auto& action = command.at("do");
  if (action == "expose") {
    auto memory =
        filled(allocate(command["kind"], command["type"], command["shape"]), command["seed"]);
    auto exposed = must(engine_.expose(memory, {command["rights"], "weights"}));
    tensors_[exposed.handle().descriptor().generation] = {memory, memory.owner, exposed};
    return exposed.handle().to_bytes();
  }
  if (action == "counters") {
    auto now = engine_.statistics();
    int64_t moved = 0;
    for (const auto& [name, bytes] : now.bytes_by_transport)
      moved += bytes;
    return {{"registered_bytes", now.registered_bytes}, {"bytes_moved", moved}};
  }
  if (action == "read") {
    auto source = handle_in(command["handle"]);
    auto target = allocate(command["kind"], source.geometry().type, source.geometry().shape);
    auto moved = engine_.read(source, target).get();
    if (!moved)
      return {{"error", encode(moved.error())}};
    return {{"bytes", bytes_of(target)}, {"transport", moved->bytes_by_transport.begin()->first}};
  }
  if (action == "locate")
    return encode(
        must(engine_.locate(must(peer_id::parse(command["peer"].get<std::string>()))).get()));
  if (action == "shell")
    return std::system(command["line"].get<std::string>().c_str());
  if (action == "write") {
    auto target = handle_in(command["handle"]);
    auto source = allocate(command["kind"], target.geometry().type, target.geometry().shape);
    pending_ = engine_.write(std::vector<transfer_item>(
        command["times"].get<size_t>(), transfer_item{target, filled(source, command["seed"])}));
    return true;
  }
  if (action == "finish") {
    auto result = pending_->get();
    return result ? json(true) : json{result.error().code, result.error().cause};
  }
  auto& one = tensors_.at(handle_in(command["handle"]).descriptor().generation);
  if (action == "content") {
    auto bytes = bytes_of(one.memory);
    return json::binary({bytes.begin(), bytes.end()});
  }
  if (action == "is_released")
    return one.watched.expired();
  if (action == "drop")
    one.exposed.drop();
  else if (action == "free")
    one.memory = {};
  else
    filled(one.memory, command.at("seed"));
  return true;
}

agent::agent(const settings& options, unique_fd socket) : socket_(std::move(socket)) {
  start_engine(options, {});
}

agent::agent(const settings& options, const agent_launch& launch) {
  std::vector<const char*> arguments;
  arguments.reserve(launch.prefix.size());
  for (const auto& word : launch.prefix)
    arguments.push_back(word.c_str());
  auto program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("agent");
  arguments.insert(arguments.end(), {program.c_str(), nullptr});
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    throw std::runtime_error{"no socket pair"};
  socket_.reset(ends[0]);
  unique_fd theirs{ends[1]};
  pid_ = ::fork();
  if (pid_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(theirs.get(), STDIN_FILENO);
    ::execvp(arguments.front(), const_cast<char**>(arguments.data()));
    ::_exit(127);
  }
  theirs.reset();
  start_engine(options, launch);
}

void agent::start_engine(const settings& options, const agent_launch& launch) {
  call({{"settings", options.describe()},
        {"token", options.token},
        {"unprivileged", launch.unprivileged},
        {"memlock", launch.memlock}});
}

agent::~agent() {
  kill();
}

json agent::call(const json& command) {
  if (local_)
    return local_->run(command);
  send_json(socket_.get(), command);
  auto reply = receive_json(socket_.get());
  if (reply.is_null())
    throw std::runtime_error{"the agent has gone"};
  if (reply.contains("thrown"))
    throw std::runtime_error{reply["thrown"].get<std::string>()};
  return reply;
}

json agent::call(const std::string& action, const handle& tensor, json command) {
  command["do"] = action;
  command["handle"] = tensor.to_bytes();
  return call(command);
}

handle agent::expose(memory_kind kind, dtype type, const dims& shape, uint64_t seed,
                     access_rights rights) {
  return handle_in(call({{"do", "expose"},
                         {"kind", kind},
                         {"type", type},
                         {"shape", shape},
                         {"seed", seed},
                         {"rights", rights}}));
}

std::string agent::content(const handle& tensor) {
  auto reply = call("content", tensor);
  const auto& bytes = reply.get_binary();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

expected<bytes_read> agent::read(const handle& source, memory_kind into) {
  auto reply = call("read", source, {{"kind", into}});
  if (error failure; reply.contains("error") && decode(reply["error"].get<std::string>(), failure))
    return unexpected{failure};
  return bytes_read{reply.at("bytes"), reply.at("transport")};
}

locality agent::locate(const peer_id& peer) {
  locality found;
  EXPECT_TRUE(
      decode(call({{"do", "locate"}, {"peer", to_string(peer)}}).get<std::string>(), found));
  return found;
}

void agent::start_writing(const handle& target, uint64_t seed, int times, memory_kind from) {
  call("write", target, {{"seed", seed}, {"times", times}, {"kind", from}});
}

expected<void> agent::finish() {
  auto reply = call({{"do", "finish"}});
  if (reply.is_array())
    return unexpected{error{reply[0], reply[1]}};
  return {};
}

void agent::freeze() {
  ::kill(pid_, SIGSTOP);
  ::waitpid(pid_, nullptr, WUNTRACED);
}

void agent::resume() {
  ::kill(pid_, SIGCONT);
}

void agent::kill() {
  if (pid_ <= 0)
    return;
  ::kill(pid_, SIGKILL);
  ::waitpid(std::exchange(pid_, 0), nullptr, 0);
}

} // namespace shardwire::test
