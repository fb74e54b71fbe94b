#include "shardwire/runtime/keeper/stored_logs.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fstream>

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire::stored_logs {
namespace {

namespace fs = std::filesystem;

constexpr size_t kept_folders = 32;
constexpr int64_t page_size = 1 << 20;

fs::path index_file(const std::string& mesh) {
  return default_folder(mesh) / "mesh.json";
}

unique_fd open_folder(const fs::path& folder) {
  return unique_fd{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
}

/// Appending to a file does not change its folder's own time.
fs::file_time_type last_written(const fs::path& folder) {
  std::error_code problem;
  std::error_code ignored;
  auto latest = fs::last_write_time(folder, ignored);
  for (fs::directory_iterator entry{folder, problem}, end; !problem && entry != end;
       entry.increment(problem))
    latest = std::max(latest, entry->last_write_time(ignored));
  return latest;
}

/// A mesh that runs has its name if this host shares the launcher's home folder, and its keeper's
/// lock if it runs here.
void remove_oldest_folders(const fs::path& parent) {
  auto named = mesh_files::names();
  std::multimap<fs::file_time_type, fs::path, std::greater<>> ended;
  std::error_code problem;
  std::error_code ignored;
  for (fs::directory_iterator entry{parent, problem}, end; !problem && entry != end;
       entry.increment(problem))
    if (!std::ranges::binary_search(named, entry->path().filename().string()))
      ended.emplace(last_written(entry->path()), entry->path());
  size_t count = 0;
  for (const auto& [time, folder] : ended)
    if (++count > kept_folders && ::flock(open_folder(folder).get(), LOCK_EX | LOCK_NB) == 0)
      fs::remove_all(folder, ignored);
}

/// One of a log's two files, as large as it was when it was opened.
struct part {
  unique_fd file;
  uint64_t inode = 0;
  int64_t size = 0;

  std::string bytes(int64_t from, int64_t to) const {
    std::string text(std::max<int64_t>(std::min(to, size) - from, 0), '\0');
    text.resize(std::max<ssize_t>(::pread(file.get(), text.data(), text.size(), from), 0));
    return text;
  }

  log_position position(int64_t offset) const {
    return {inode, offset, short_fingerprint(bytes(std::max<int64_t>(offset - 256, 0), offset))};
  }
};

/// The older first. There is at least one.
expected<std::vector<part>> open_parts(const fs::path& file) {
  std::vector<part> parts;
  int cause = ENOENT;
  // The newer is opened first, so that a rotation in between shows as one file twice.
  for (const auto& path : {file, older_file(file)}) {
    unique_fd opened{::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
    struct stat about {};
    if (!opened || ::fstat(opened.get(), &about) != 0)
      cause = path == file ? errno : cause;
    else if (parts.empty() || parts.front().inode != about.st_ino)
      parts.insert(parts.begin(), part{std::move(opened), about.st_ino, about.st_size});
  }
  if (parts.empty())
    return fail(errc::not_found, "cannot read {}: {}", file.string(), errno_text(cause));
  return parts;
}

/// The part and the offset at which the last `lines` lines begin.
std::pair<size_t, int64_t> find_tail(const std::vector<part>& parts, int64_t lines) {
  for (size_t i = parts.size(); lines >= 0 && i-- > 0;)
    for (int64_t to = parts[i].size; to > 0; to -= page_size) {
      auto from = std::max<int64_t>(to - page_size, 0);
      auto text = parts[i].bytes(from, to);
      for (auto at = std::ssize(text); at-- > 0;)
        if (text[at] == '\n' && lines-- == 0)
          return {i, from + at + 1};
    }
  return {0, 0};
}

} // namespace

fs::path default_folder(const std::string& mesh) {
  return state_folder() / "logs" / mesh;
}

fs::path file_in(const fs::path& folder, int64_t rank) {
  return folder / fmt::format("rank-{}.log", rank);
}

fs::path older_file(const fs::path& file) {
  return file.string() + ".1";
}

expected<unique_fd> claim_default_folder(const std::string& mesh) {
  auto folder = default_folder(mesh);
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  bool is_there = ::mkdir(folder.c_str(), S_IRWXU) == 0 || errno == EEXIST;
  auto claim = is_there ? open_folder(folder) : unique_fd{};
  if (!claim || ::fchmod(claim.get(), S_IRWXU) != 0)
    return fail(errc::io, "cannot keep logs in {}: {}; set XDG_STATE_HOME to a folder of yours",
                folder.string(), errno_text(errno));
  ::flock(claim.get(), LOCK_SH | LOCK_NB);
  ::futimens(claim.get(), nullptr);
  remove_oldest_folders(folder.parent_path());
  return claim;
}

expected<void> store_index(const index& where) {
  SHARDWIRE_CHECK(claim_default_folder(where.record.name));
  auto file = index_file(where.record.name);
  json content{{"record", where.record}, {"folder", where.folder}};
  if (!(std::ofstream{file} << dump(content) << '\n' << std::flush))
    return fail(errc::io, "cannot write {}: {}; set XDG_STATE_HOME to a folder of yours",
                file.string(), errno_text(errno));
  return {};
}

expected<index> load_index(const std::string& mesh) {
  SHARDWIRE_CHECK(check_name(mesh, "a mesh"));
  SHARDWIRE_TRY(content, read_json_file(index_file(mesh), "index of logs"));
  SHARDWIRE_TRY(record, value_as<mesh_record>(member(content, "record")));
  SHARDWIRE_TRY(folder, value_as<std::string>(member(content, "folder")));
  return index{std::move(record), std::move(folder)};
}

expected<log_page> read(const fs::path& file, const log_request& request) {
  SHARDWIRE_TRY(parts, open_parts(file));
  const auto& from = request.from;
  bool is_first = from.inode == 0;
  size_t which = std::ranges::find_if(
                     parts, [&](const part& one) { return one.position(from.offset) == from; }) -
                 parts.begin();
  auto offset = from.offset;
  log_page page{.follows_gap = !is_first && which == parts.size()};
  if (which == parts.size())
    std::tie(which, offset) = find_tail(parts, is_first ? request.tail : -1);
  if (offset >= parts[which].size && which + 1 < parts.size())
    std::tie(which, offset) = std::pair{which + 1, 0};
  page.text = parts[which].bytes(offset, offset + page_size);
  bool is_last_part = which + 1 == parts.size();
  page.has_more = !is_last_part || std::ssize(page.text) == page_size;
  // The rest of a line may be about to be written.
  if (auto end = page.text.rfind('\n'); end != std::string::npos || !page.has_more)
    page.text.resize(end + 1);
  page.next = parts[which].position(offset + std::ssize(page.text));
  page.has_more = page.has_more && !page.text.empty();
  return page;
}

} // namespace shardwire::stored_logs
