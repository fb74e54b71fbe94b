#include "shardwire/runtime/mesh/mesh_record.hpp"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

namespace fs = std::filesystem;

constexpr int format_version = 1;

fs::path folder() {
  return state_folder() / "meshes";
}

fs::path file_of(const std::string& name) {
  return folder() / (name + ".json");
}

} // namespace

std::string own_host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

fs::path state_folder() {
  const char* state = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  if (state != nullptr && *state == '/')
    return fs::path{state} / "shardwire";
  if (const auto* user = home == nullptr ? ::getpwuid(::getuid()) : nullptr)
    home = user->pw_dir;
  return fs::path{home != nullptr ? home : "."} / ".local/state/shardwire";
}

void to_json(json& out, const mesh_record& value) {
  out = {{"version", format_version}, {"id", value.id},           {"name", value.name},
         {"mesh", value.shape},       {"keepers", value.keepers}, {"processes", value.processes},
         {"hosts", value.hosts}};
}

void from_json(const json& in, mesh_record& value) {
  if (in.at("version") != format_version)
    throw std::invalid_argument{"another release wrote it"};
  value = {in.at("id"), in.at("name"), in.at("mesh"), in.at("keepers"), in.at("processes")};
  value.hosts = in.value("hosts", value.hosts);
  if (!value.hosts.empty() && value.hosts.size() != value.peers().size())
    throw std::invalid_argument{"its hosts do not fit its addresses"};
  if (value.keepers.empty() ? std::ssize(value.processes) != value.shape.ranks()
                            : value.shape.ranks() % value.keepers.size() != 0)
    throw std::invalid_argument{"its addresses do not fit its shape"};
}

expected<void> check_name(const std::string& name, std::string_view what) {
  auto fits = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  };
  if (name.empty() || name.size() > 100 || name.front() == '-' || name.front() == '.' ||
      !std::all_of(name.begin(), name.end(), fits))
    return fail(errc::invalid_argument,
                "'{}' cannot name {}; use up to 100 letters, digits and \"_-.\", and begin with a "
                "letter or digit",
                name, what);
  return {};
}

std::vector<std::string> mesh_files::names() {
  std::vector<std::string> found;
  std::error_code problem;
  for (fs::directory_iterator entry{folder(), problem}, end; !problem && entry != end;
       entry.increment(problem))
    if (entry->path().extension() == ".json" && check_name(entry->path().stem(), "a mesh"))
      found.push_back(entry->path().stem());
  std::sort(found.begin(), found.end());
  return found;
}

expected<mesh_record> mesh_files::load(const std::string& name) {
  SHARDWIRE_CHECK(check_name(name, "a mesh"));
  if (std::error_code ignored; !fs::exists(file_of(name), ignored)) {
    auto nearest = nearest_names(name, names(), 1);
    return fail(
        errc::invalid_argument, "no mesh is named '{}'; {}", name,
        nearest.empty() ? "launch one with --name" : "did you mean " + nearest.front() + "?");
  }
  auto record = read_json_file(file_of(name), "mesh record").and_then(value_as<mesh_record>);
  if (!record)
    return fail(errc::io, "cannot read {} ({}); end that mesh by hand, and remove the file",
                file_of(name).string(), record.error().cause);
  record->name = name;
  return record;
}

std::filesystem::path mesh_files::path(const std::string& name) {
  return file_of(name);
}

error mesh_files::taken(const std::string& name) {
  return make_failure(
      errc::invalid_argument,
      "a mesh named '{0}' exists; choose another name, run `shardwire stop {0}`, or if "
      "its hosts have gone for good remove {1}",
      name, file_of(name).string());
}

expected<void> mesh_files::store(const mesh_record& record) {
  std::error_code problem;
  fs::create_directories(folder(), problem);
  auto draft = folder() / ("." + record.id);
  bool is_written = (std::ofstream{draft} << dump(record) << '\n' << std::flush).good();
  // A link appears whole or not at all, and never replaces another mesh's file.
  int cause = is_written && ::link(draft.c_str(), file_of(record.name).c_str()) == 0 ? 0 : errno;
  fs::remove(draft, problem);
  if (is_written && cause == EEXIST)
    return unexpected{taken(record.name)};
  if (!is_written || cause != 0)
    return fail(errc::io, "cannot write to {}: {}; set XDG_STATE_HOME to a folder of yours",
                folder().string(), errno_text(cause));
  return {};
}

void mesh_files::remove(const mesh_record& record) {
  std::error_code ignored;
  if (auto stored = load(record.name); stored && stored->id == record.id)
    fs::remove(file_of(record.name), ignored);
}

} // namespace shardwire
