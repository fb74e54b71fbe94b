#include "shardwire/net/auth/token.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/random.h>
#include <sys/stat.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <random>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {
namespace {

namespace fs = std::filesystem;

fs::path token_file() {
  if (const char* config = std::getenv("XDG_CONFIG_HOME"); config != nullptr && *config == '/')
    return fs::path{config} / "shardwire/token";
  const char* home = std::getenv("HOME");
  if (const auto* user = home == nullptr ? ::getpwuid(::geteuid()) : nullptr)
    home = user->pw_dir;
  return fs::path{home != nullptr ? home : "/"} / ".config/shardwire/token";
}

/// Linked into place whole, so that processes that race all end up with the first one's token.
bool create_token_file(const fs::path& file) {
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  auto draft = file.string() + ".XXXXXX";
  unique_fd out{::mkostemp(draft.data(), O_CLOEXEC)};
  if (!out)
    return false;
  auto line = make_token() + "\n";
  bool made = ::write(out.get(), line.data(), line.size()) == std::ssize(line) &&
              ::close(out.release()) == 0 &&
              (::link(draft.c_str(), file.c_str()) == 0 || errno == EEXIST);
  int cause = errno;
  ::unlink(draft.c_str());
  errno = cause;
  return made;
}

} // namespace

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  if (::getrandom(bytes.data(), count, 0) != static_cast<ssize_t>(count)) {
    std::random_device fallback;
    for (auto& byte : bytes)
      byte = static_cast<char>(fallback());
  }
  return bytes;
}

uint64_t random_id() {
  uint64_t id = 0;
  while (id == 0)
    std::memcpy(&id, random_bytes(sizeof id).data(), sizeof id);
  return id;
}

std::string make_token() {
  std::string token;
  for (unsigned char byte : random_bytes(32))
    token += fmt::format("{:02x}", byte);
  return token;
}

expected<std::string> user_token() {
  auto file = token_file();
  unique_fd in{::open(file.c_str(), O_RDONLY | O_CLOEXEC)};
  if (!in && errno == ENOENT && create_token_file(file))
    in.reset(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (!in || ::fstat(in.get(), &status) != 0)
    return fail(errc::auth, "cannot use the token file {}: {}; set SHARDWIRE_TOKEN instead",
                file.string(), errno_text(errno));
  if (status.st_uid != ::geteuid() || (status.st_mode & 077) != 0)
    return fail(errc::auth, "the token file {} is not private to you; delete it, or chmod 600 it",
                file.string());
  std::array<char, 4096> text{};
  auto size = std::max<ssize_t>(::read(in.get(), text.data(), text.size()), 0);
  auto token = trim({text.data(), static_cast<size_t>(size)});
  if (token.empty())
    return fail(errc::auth, "the token file {} is empty; delete it, and a new one will be made",
                file.string());
  return std::string{token};
}

} // namespace shardwire
