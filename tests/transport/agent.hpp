#pragma once

// The other side of a transport test: an engine that does what it is told, in a process of its own.

#include <sys/types.h>

#include <map>
#include <memory>
#include <string>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire::test {

/// On a GPU: from `cuMemAlloc`; mapped in chunks; and the same, made without a way to export it.
enum class memory_kind { ordinary, shareable, gpu, gpu_mapped, gpu_private };

view allocate(memory_kind kind, dtype type, const dims& shape);

/// Carries out commands on an engine.
class agent_state {
public:
  explicit agent_state(engine& own) : engine_(own) {}

  json run(const json& command);

private:
  struct tensor {
    view memory;
    std::weak_ptr<void> watched;
    buffer exposed;
  };

  engine& engine_;
  std::map<uint64_t, tensor> tensors_;
  std::optional<future<transfer_report>> pending_;
};

struct agent_launch {
  std::vector<std::string> prefix; ///< A command that runs it, such as `unshare`.
  bool unprivileged = false;
  int64_t memlock = -1;
};

struct bytes_read {
  std::string bytes;
  std::string transport;
};

class agent {
public:
  /// In a new process.
  explicit agent(const settings& options, const agent_launch& launch = {});
  /// At the other end of a socket.
  agent(const settings& options, unique_fd socket);
  /// In this process, on an engine that exists.
  explicit agent(engine& own) : local_(std::make_unique<agent_state>(own)) {}
  ~agent();

  /// Exposes a tensor that `filled` has filled from `seed`.
  handle expose(memory_kind kind, dtype type, const dims& shape, uint64_t seed,
                access_rights rights = access_rights::read_only);

  /// Drops the buffer, and keeps the memory.
  void drop(const handle& tensor) { call("drop", tensor); }
  /// Lets go of the agent's own reference to the memory.
  void free(const handle& tensor) { call("free", tensor); }
  bool is_released(const handle& tensor) { return call("is_released", tensor); }
  void refill(const handle& tensor, uint64_t seed) { call("refill", tensor, {{"seed", seed}}); }
  std::string content(const handle& tensor);
  int64_t counter(const std::string& name) { return call({{"do", "counters"}}).at(name); }

  /// Reads a peer's tensor.
  expected<bytes_read> read(const handle& source, memory_kind into = memory_kind::ordinary);
  locality locate(const peer_id& peer);

  /// Starts to write the same bytes to a peer's tensor `times` times, in one batch.
  void start_writing(const handle& target, uint64_t seed, int times,
                     memory_kind from = memory_kind::ordinary);
  expected<void> finish();

  /// Throws if the agent does.
  json call(const json& command);
  json call(const std::string& action, const handle& tensor, json command = json::object());

  void freeze();
  void resume();
  void kill();
  pid_t pid() const { return pid_; }

private:
  void start_engine(const settings& options, const agent_launch& launch);

  std::unique_ptr<agent_state> local_;
  unique_fd socket_;
  pid_t pid_ = 0;
};

int64_t open_descriptors();

/// As the kernel counts it for this process.
int64_t pinned_bytes();

void send_json(int socket, const json& value);

/// Null once the other side has gone.
json receive_json(int socket);

} // namespace shardwire::test
