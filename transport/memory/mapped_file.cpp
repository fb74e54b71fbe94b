#include "shardwire/transport/memory/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <chrono>
#include <thread>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/shm/huge_pages.hpp"

namespace shardwire {
namespace {

bool is_same_time(const statx_timestamp& now, const timespec& before) {
  return now.tv_sec == before.tv_sec && now.tv_nsec == before.tv_nsec;
}

/// File times move in steps, so a write in the same step as the one before it would leave no trace.
void wait_for_next_time_step(const timespec& written) {
  using namespace std::chrono;
  nanoseconds step = written.tv_nsec == 0 ? milliseconds{1010} : milliseconds{10};
  auto age = system_clock::now().time_since_epoch() - seconds{written.tv_sec} -
             nanoseconds{written.tv_nsec};
  if (abs(age) < step)
    std::this_thread::sleep_for(step - age);
}

} // namespace

expected<std::shared_ptr<mapped_file>> mapped_file::of(
    std::shared_ptr<const safetensors_file> file) {
  auto size = file->status().st_size;
  void* base = map_for_huge_pages(file->descriptor(), size, PROT_READ);
  if (base == MAP_FAILED)
    return errno == ENOMEM
               ? fail(errc::limit, "cannot map {}: {}; raise `ulimit -v` or vm.max_map_count",
                      file->path().string(), errno_text(ENOMEM))
               : fail(errc::io, "cannot map {}: {}; copy it to a file system that allows mmap",
                      file->path().string(), errno_text(errno));
  wait_for_next_time_step(file->status().st_ctim);
  auto* begin = static_cast<std::byte*>(base);
  return std::make_shared<mapped_file>(std::move(file), address_range{begin, begin + size});
}

mapped_file::mapped_file(std::shared_ptr<const safetensors_file> file, address_range mapping)
    : file_(std::move(file)), mapping_(mapping), guard_(std::in_place, mapping) {
  std::error_code ignored;
  path_ = std::filesystem::absolute(file_->path(), ignored);
}

mapped_file::~mapped_file() {
  guard_.reset();
  ::munmap(mapping_.begin, mapping_.size());
}

std::string mapped_file::identity() const {
  const auto& opened = file_->status();
  return fmt::format("{} {} {}.{}", path_.filename().string(), opened.st_size,
                     opened.st_mtim.tv_sec, opened.st_mtim.tv_nsec);
}

bool mapped_file::is_at_its_path() const {
  struct stat found {};
  return ::stat(path_.c_str(), &found) == 0 && found.st_dev == file_->status().st_dev &&
         found.st_ino == file_->status().st_ino;
}

expected<void> mapped_file::check() const {
  const auto& opened = file_->status();
  struct statx now {};
  // A network file system would otherwise answer from its cache.
  if (::statx(file_->descriptor(), "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS,
              &now) != 0)
    return fail(errc::io, "cannot read {}: {}; open the checkpoint again", path_.string(),
                errno_text(errno));
  // A writer can set the time of writing back, as `cp -p` does, but not the time of the last
  // change. That also moves with the file's name, links, mode and owner.
  auto hides_a_write = [&] {
    return !is_same_time(now.stx_ctime, opened.st_ctim) && now.stx_nlink == opened.st_nlink &&
           now.stx_mode == opened.st_mode && now.stx_uid == opened.st_uid &&
           now.stx_gid == opened.st_gid && is_at_its_path();
  };
  if (static_cast<off_t>(now.stx_size) != opened.st_size ||
      !is_same_time(now.stx_mtime, opened.st_mtim) || hides_a_write())
    return fail(errc::mismatch,
                "{} has changed since the checkpoint was opened; open it again once it is "
                "complete, and save later ones under another name",
                path_.string());
  if (guard_->has_faulted())
    return fail(errc::io, "cannot read {}; check its disk, and open the checkpoint again",
                path_.string());
  return {};
}

} // namespace shardwire
