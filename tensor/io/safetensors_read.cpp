#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/io/safetensors.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire {
namespace {

static_assert(std::endian::native == std::endian::little, "files and wires are little-endian");

constexpr int64_t length_field = 8;
constexpr std::string_view usual_mend = "download it again, or save it anew as safetensors";
/// From this length on, a run of bytes is worth a system call of its own.
constexpr int64_t long_run = 4 << 10;
/// Shorter runs are read together with the gaps between them, if those are at most this long.
constexpr int64_t widest_gap = 32 << 10;
constexpr int64_t read_buffer_size = 512 << 10;

expected<dims> parse_sizes(const json& list, std::string_view field) {
  auto is_size = [](const json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX / 2;
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_size))
    return fail(errc::invalid_argument, "its {} is {}, not a list of sizes", field, excerpt(list));
  return list.get<dims>();
}

expected<stored_tensor> parse_entry(const std::string& name, const json& entry, int64_t start) {
  const auto& type_name = member(entry, "dtype");
  auto type = parse_dtype(type_name.is_string() ? type_name.get<std::string>() : "");
  if (!type)
    return fail(errc::invalid_argument, "its dtype {} is unknown", excerpt(type_name));
  SHARDWIRE_TRY(shape, parse_sizes(member(entry, "shape"), "shape"));
  SHARDWIRE_TRY(offsets, parse_sizes(member(entry, "data_offsets"), "data_offsets"));
  if (auto values = traits_of(*type).values; values > 1) {
    if (shape.empty() || shape.back() % values != 0)
      return fail(errc::invalid_argument, "its {} rows of shape {} do not end on a whole byte",
                  to_string(*type), to_string(shape));
    shape.back() /= values;
  }
  SHARDWIRE_TRY(size, byte_count(*type, shape));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != size)
    return fail(errc::invalid_argument, "{} {} needs {} bytes but its data_offsets are {}",
                to_string(*type), to_string(shape), size, to_string(offsets));
  return stored_tensor{{name, *type, std::move(shape)}, {start + offsets[0], start + offsets[1]}};
}

/// What people commonly name in place of a safetensors file, by its first eight bytes.
const char* other_format(std::string_view start) {
  if (start == "version ")
    return "a Git LFS pointer; fetch the weights with `git lfs pull`";
  if (start.starts_with("PK\3\4") && start.substr(4) != std::string(4, '\0'))
    return "a zip archive, as from torch.save; convert it to safetensors";
  if (start.starts_with('{') && start.find('\0') == std::string_view::npos)
    return "JSON and holds no weights; name the model's folder";
  return nullptr;
}

/// The format allows neither holes nor overlaps.
expected<void> check_tiling(std::vector<stored_tensor>& tensors, int64_t start, int64_t file_size) {
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return std::tie(a.position.begin, a.position.end) < std::tie(b.position.begin, b.position.end);
  });
  for (const auto& tensor : tensors) {
    if (tensor.position.begin != start)
      return fail(errc::invalid_argument, "is inconsistent: tensor '{}' {} the data before it",
                  tensor.name, tensor.position.begin < start ? "overlaps" : "leaves a gap after");
    start = tensor.position.end;
  }
  if (start < file_size)
    return fail(errc::invalid_argument,
                "is inconsistent: its header describes {} bytes but it has {}", start, file_size);
  return {};
}

/// How far the source of a pattern reaches before its first wide gap.
int64_t reach_of_near_runs(const copy_pattern& pattern) {
  auto reach = pattern.run;
  for (auto level = pattern.loops.size(); level-- > 0;) {
    const auto& loop = pattern.loops[level];
    if (loop.source_stride < 0 || loop.source_stride - reach > widest_gap)
      break;
    reach += loop.source_stride * (loop.count - 1);
  }
  return reach;
}

/// For a target whose order is the file's, unless the runs are long.
expected<void> read_runs(const safetensors_file& file, int64_t position, const geometry& source,
                         const view& target) {
  SHARDWIRE_TRY(hull, source.hull());
  auto first = source.offset * size_of(source.type);
  auto pattern = copy_pattern::between(source, target.geometry);
  auto reach = pattern.run < long_run ? reach_of_near_runs(pattern) : pattern.run;
  std::vector<std::byte> window(reach > pattern.run ? std::min(reach, read_buffer_size) : 0);
  byte_range held;
  for (run_cursor cursor{pattern, {0, pattern.bytes()}}; !cursor.done();) {
    auto run = cursor.peek();
    auto begin = first + run.source;
    std::span to{target.data() + run.target, static_cast<size_t>(run.length)};
    cursor.advance(run.length);
    if (window.empty()) {
      SHARDWIRE_CHECK(file.read_bytes(position + begin, to));
      continue;
    }
    if (begin < held.begin || begin + run.length > held.end) {
      held = {begin, std::min(begin + std::ssize(window), hull.end)};
      SHARDWIRE_CHECK(file.read_bytes(position + begin, std::span{window}.first(held.size())));
    }
    std::memcpy(to.data(), &window[begin - held.begin], to.size());
  }
  return {};
}

} // namespace

expected<safetensors_file> safetensors_file::open(const std::filesystem::path& path) {
  SHARDWIRE_TRY(result, open_header(path));
  if (!result.tensors_.empty() && result.tensors_.back().position.end > result.size_)
    return fail(errc::invalid_argument,
                "{} is truncated: its header describes {} bytes but it has {}; {}", path.string(),
                result.tensors_.back().position.end, result.size_, usual_mend);
  return std::move(result);
}

expected<safetensors_file> safetensors_file::open_data(const std::filesystem::path& path) {
  safetensors_file result;
  result.path_ = path;
  // O_NONBLOCK, because opening a named pipe would otherwise wait for a writer.
  result.file_.reset(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!result.file_ && errno == EMFILE)
    return fail(errc::limit, "cannot open {}: {}; raise `ulimit -n` above the number of files",
                path.string(), errno_text(errno));
  auto& status = result.status_;
  if (!result.file_ || ::fstat(result.file_.get(), &status) != 0)
    return fail(errc::invalid_argument,
                "cannot open {}: {}; name a file or folder on this host, downloaded whole",
                path.string(), errno_text(errno));
  if (!S_ISREG(status.st_mode))
    return fail(errc::invalid_argument, "{} is not a regular file; name a .safetensors file",
                path.string());
  result.size_ = status.st_size;
  return result;
}

expected<safetensors_file> safetensors_file::open_header(const std::filesystem::path& path) {
  SHARDWIRE_TRY(result, open_data(path));
  std::string start(length_field, '\0');
  if (result.read_bytes(0, std::as_writable_bytes(std::span{start})))
    if (const char* other = other_format(start))
      return fail(errc::invalid_argument, "{} is {}", path.string(), other);
  if (auto header = result.read_header(result.size_); !header)
    return fail(header.error().code, "{} {}; {}", path.string(), header.error().cause, usual_mend);
  return std::move(result);
}

expected<void> safetensors_file::read_header(int64_t file_size) {
  std::string text(length_field, '\0');
  if (!read_bytes(0, std::as_writable_bytes(std::span{text})))
    return fail(errc::invalid_argument, "is truncated: it has only {} bytes", file_size);
  uint64_t header_size = 0;
  std::memcpy(&header_size, text.data(), length_field);
  if (header_size > max_header_size)
    return fail(errc::invalid_argument,
                "is not a safetensors file: its header would be {} bytes, and the limit is {}",
                header_size, max_header_size);
  auto start = length_field + static_cast<int64_t>(header_size);
  if (start > file_size)
    return fail(errc::invalid_argument, "is truncated: it ends inside its header");
  text.resize(header_size);
  SHARDWIRE_CHECK(read_bytes(length_field, std::as_writable_bytes(std::span{text})));
  auto header = parse_json(std::exchange(text, {}));
  if (!header || !header->is_object())
    return fail(errc::invalid_argument, "has a damaged header: {}",
                header ? "it is not a JSON object" : header.error().cause);
  for (const auto& [name, entry] : header->items()) {
    if (name == "__metadata__") {
      for (const auto& [key, value] : entry.items())
        metadata_[key] = value.is_string() ? std::move(value.get_ref<std::string&>()) : dump(value);
      continue;
    }
    if (name.size() > max_name_bytes)
      return fail(errc::invalid_argument, "has a name of {} bytes, and the limit is {}",
                  name.size(), max_name_bytes);
    auto tensor = parse_entry(name, entry, start);
    if (!tensor)
      return fail(errc::invalid_argument, "is inconsistent at tensor '{}': {}", name,
                  tensor.error().cause);
    tensors_.push_back(std::move(*tensor));
  }
  return check_tiling(tensors_, start, file_size);
}

expected<void> safetensors_file::read(int64_t position, const geometry& source,
                                      const view& target) const {
  SHARDWIRE_CHECK(check_target(target));
  SHARDWIRE_CHECK(check_same_elements(source, target.geometry));
  if (auto pattern = copy_pattern::between(source, target.geometry);
      pattern.run >= long_run || pattern.loops.empty())
    return read_runs(*this, position, source, target);
  std::vector<std::byte> buffer(std::min(source.bytes(), read_buffer_size));
  for (const auto& [in_target, in_file] :
       cut_into_blocks(target.geometry, source, read_buffer_size)) {
    auto packed = view::dense(buffer.data(), source.type, in_file.shape, nullptr);
    SHARDWIRE_CHECK(read_runs(*this, position, in_file, packed));
    convert_unchecked(packed, target.with(in_target));
  }
  return {};
}

expected<void> safetensors_file::read_bytes(int64_t position, std::span<std::byte> target) const {
  while (!target.empty()) {
    auto count = ::pread(file_.get(), target.data(), target.size(), position);
    if (count < 0 && errno == EINTR)
      continue;
    if (count <= 0)
      return fail(errc::io, "cannot read {}: {}; keep the file unchanged while it is in use",
                  path_.string(), count == 0 ? "it has been cut short" : errno_text(errno));
    position += count;
    target = target.subspan(count);
  }
  return {};
}

} // namespace shardwire
