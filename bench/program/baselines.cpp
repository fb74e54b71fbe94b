#include "baselines.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <cstring>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/console.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {
namespace {

/// The environment that `./dev test` makes beside the build, if there is one.
std::string default_python() {
  std::error_code ignored;
  auto beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path() /
      "python-test/bin/python";
  return std::filesystem::exists(beside, ignored) ? beside.string() : "python3";
}

} // namespace

expected<memcpy_baseline> memcpy_baseline::create(int64_t bytes) {
  SHARDWIRE_TRY(source, allocate_shareable(dtype::u8, {bytes}));
  SHARDWIRE_TRY(target, allocate_shareable(dtype::u8, {bytes}));
  std::memset(source.data(), 1, bytes);
  memcpy_baseline result;
  result.source_ = source;
  result.target_ = target;
  return result;
}

double memcpy_baseline::run() const {
  auto bytes = source_.geometry.bytes();
  auto half = bytes / 2;
  std::memset(target_.data(), 0, bytes);
  auto started = std::chrono::steady_clock::now();
  std::thread other{[&] { std::memcpy(target_.data(), source_.data(), half); }};
  std::memcpy(target_.data() + half, source_.data() + half, bytes - half);
  other.join();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - started}.count();
}

expected<std::unique_ptr<gloo_baseline>> gloo_baseline::start(std::string python,
                                                              const char* script, int64_t ranks,
                                                              const std::filesystem::path& scratch,
                                                              const std::string& job) {
  if (python.empty())
    python = default_python();
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
    return fail(errc::limit, "cannot start gloo: {}; raise `ulimit -n`", errno_text(errno));
  auto result = std::make_unique<gloo_baseline>();
  result->socket_.reset(ends[0]);
  unique_fd theirs{ends[1]};
  std::vector<process_spec> specs;
  specs.reserve(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank)
    specs.push_back({{python, "-c", script, std::to_string(rank), scratch / "gloo-store", job},
                     {{"GLOO_SOCKET_IFNAME", "lo"}},
                     theirs.get(),
                     theirs.get()});
  SHARDWIRE_TRY(group, process_group::launch(specs, [socket = ends[0]](const process_exit&) {
                  ::shutdown(socket, SHUT_RD);
                }));
  result->processes_ = std::move(group);
  auto version = result->read_line();
  if (!version && version.error().code == errc::peer_lost)
    return fail(errc::unavailable,
                "{} cannot run the gloo baseline; name a Python that has PyTorch with --python, or "
                "use ./dev bench",
                python);
  SHARDWIRE_CHECK(version);
  result->torch_version_ = *version;
  return result;
}

expected<json> gloo_baseline::run() {
  ::send(socket_.get(), "\n", 1, MSG_NOSIGNAL);
  return read_line().and_then(parse_json);
}

/// Skips what gloo itself prints.
expected<std::string> gloo_baseline::read_line() {
  constexpr std::string_view marker = "answer: ";
  auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes{5};
  for (std::string line; std::chrono::steady_clock::now() < deadline;) {
    SHARDWIRE_CHECK(check_interrupt());
    pollfd ready{socket_.get(), POLLIN, 0};
    if (::poll(&ready, 1, 200) <= 0)
      continue;
    char letter = 0;
    if (::recv(socket_.get(), &letter, 1, 0) != 1)
      return fail(errc::peer_lost, "a rank of the gloo baseline ended; see its message above");
    if (letter != '\n')
      line += letter;
    else if (auto at = line.find(marker); at != std::string::npos)
      return line.substr(at + marker.size());
  }
  return fail(errc::deadline, "the gloo baseline did not answer for 5 minutes; check free memory");
}

} // namespace shardwire
