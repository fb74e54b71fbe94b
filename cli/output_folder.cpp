#include "shardwire/cli/output_folder.hpp"

#include <vector>

#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire {

namespace fs = std::filesystem;

expected<std::unique_ptr<output_folder>> output_folder::reserve(const fs::path& folder) {
  std::unique_ptr<output_folder> result{new output_folder};
  std::error_code problem;
  auto& target = result->folder_ = fs::weakly_canonical(fs::absolute(folder, problem), problem);
  if (!target.has_filename())
    target = target.parent_path();
  result->existed_ = !problem && fs::exists(fs::symlink_status(target, problem));
  if (problem == std::errc::no_such_file_or_directory)
    problem.clear();
  if (result->existed_ && !(fs::is_directory(target, problem) && fs::is_empty(target, problem)))
    return fail(errc::invalid_argument,
                "--out {} is not an empty folder; empty it, or name a new one", folder.string());
  // Outside a folder that is yet to be made, so that even a killed run leaves that name free.
  auto home = target;
  while (!problem && !fs::exists(home, problem))
    home = home.parent_path();
  auto draft = home / fmt::format(".shardwire-partial-{:016x}", random_id());
  if (problem || !fs::create_directory(draft, problem))
    return fail(errc::invalid_argument, "cannot write to --out {}: {}; name a writable folder",
                folder.string(), problem.message());
  result->draft_ = draft;
  return result;
}

output_folder::~output_folder() {
  std::error_code ignored;
  if (!draft_.empty())
    fs::remove_all(draft_, ignored);
}

expected<void> output_folder::commit() {
  std::error_code problem;
  if (!existed_) {
    fs::create_directories(folder_.parent_path(), problem);
    fs::rename(draft_, folder_, problem);
  } else {
    // It may be a mount point or someone's current folder, and so is filled and not replaced.
    std::vector<fs::path> names;
    for (fs::directory_iterator entry{draft_, problem}, end; !problem && entry != end;
         entry.increment(problem))
      names.push_back(entry->path().filename());
    size_t moved = 0;
    while (!problem && moved < names.size()) {
      if (fs::exists(folder_ / names[moved], problem))
        problem = std::make_error_code(std::errc::file_exists);
      else
        fs::rename(draft_ / names[moved], folder_ / names[moved], problem);
      moved += problem ? 0 : 1;
    }
    for (std::error_code ignored; problem && moved > 0;)
      fs::remove(folder_ / names[--moved], ignored);
  }
  if (problem)
    return fail(errc::io, "cannot move the shards into {}: {}; give each run a folder of its own",
                folder_.string(), problem.message());
  return {};
}

} // namespace shardwire
