#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/io/safetensors.hpp"
#include "shardwire/tensor/kernels/copy.hpp"

namespace shardwire {
namespace {

bool write_all(int file, const void* data, size_t size) {
  for (const auto* next = static_cast<const char*>(data); size > 0;) {
    auto count = ::write(file, next, size);
    if (count < 0 && errno == EINTR)
      continue;
    if (count <= 0)
      return false;
    next += count;
    size -= count;
  }
  return true;
}

bool write_tensor(int file, const view& tensor) {
  auto size = tensor.geometry.bytes();
  if (tensor.geometry.is_dense())
    return write_all(file, tensor.data(), size);
  auto packed = geometry::dense(tensor.geometry.type, tensor.geometry.shape);
  auto pattern = copy_pattern::between(tensor.geometry, packed);
  std::vector<std::byte> block(std::min<int64_t>(size, 1 << 20));
  for (int64_t done = 0; done < size; done += std::ssize(block)) {
    byte_range range{done, std::min(size, done + std::ssize(block))};
    pack_runs(tensor.data(), pattern, range, block.data());
    if (!write_all(file, block.data(), range.size()))
      return false;
  }
  return true;
}

/// Embedded files are tens of megabytes of Base64, which `dump` would copy twice.
void append_json_string(std::string& text, const std::string& value) {
  if (std::all_of(value.begin(), value.end(), [](unsigned char letter) {
        return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
      }))
    text.append("\"").append(value).append("\"");
  else
    text += dump(value);
}

/// Entry by entry, since a JSON value of them all would take ten times the memory of its text.
expected<std::string> make_header(std::span<const tensor_info> tensors,
                                  const std::vector<size_t>& order,
                                  const std::map<std::string, std::string>& metadata) {
  std::string text = "{";
  size_t likely_size = 256 * (tensors.size() + metadata.size() + 1);
  for (const auto& [key, value] : metadata)
    likely_size += value.size();
  text.reserve(likely_size);
  for (const auto& [key, value] : metadata) {
    text += fmt::format("{}{}:", text.size() > 1 ? "," : R"("__metadata__":{)", dump(key));
    append_json_string(text, value);
  }
  text += metadata.empty() ? "" : "}";
  std::set<std::string_view> names{"__metadata__"};
  int64_t position = 0;
  for (auto index : order) {
    const auto& tensor = tensors[index];
    if (!names.insert(tensor.name).second)
      return fail_tensor(errc::invalid_argument, tensor.name,
                         "the name is taken by another tensor or by the metadata; rename it");
    auto shape = tensor.shape;
    if (auto values = traits_of(tensor.type).values; values > 1) {
      if (shape.empty())
        shape.push_back(1);
      shape.back() *= values;
    }
    json entry{{"dtype", to_string(tensor.type)},
               {"shape", shape},
               {"data_offsets", {position, position + tensor.bytes()}}};
    text += fmt::format("{}{}:{}", text.size() > 1 ? "," : "", dump(tensor.name), dump(entry));
    position += tensor.bytes();
  }
  text += '}';
  text.resize((text.size() + 7) / 8 * 8, ' ');
  return text;
}

} // namespace

expected<void> write_safetensors(const std::filesystem::path& path,
                                 std::span<const tensor_info> tensors, const tensor_source& source,
                                 const std::map<std::string, std::string>& metadata) {
  // The format allows no padding. With the widest elements first, every tensor is aligned anyway.
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  auto alignment = [&](size_t index) {
    return std::countr_zero(static_cast<uint64_t>(size_of(tensors[index].type)));
  };
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return alignment(a) > alignment(b); });
  SHARDWIRE_TRY(header, make_header(tensors, order, metadata));
  if (header.size() > max_header_size)
    return fail(errc::limit,
                "the header of {} would have {} bytes, and the limit is {}; give each rank fewer "
                "tensors",
                path.filename().string(), header.size(), max_header_size);

  unique_fd file{::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
  if (!file)
    return fail(errc::io, "cannot create {}: {}; choose a new file in a writable folder",
                path.string(), errno_text(errno));
  auto outcome = [&](bool written) -> expected<void> {
    if (written)
      return {};
    auto problem = errno_text(errno);
    return fail(errc::io, "cannot write {}: {}; free some space, or choose another folder",
                path.string(), problem);
  };
  tensor_sink sink = [&](const view& elements) {
    return outcome(write_tensor(file.get(), elements));
  };
  uint64_t header_size = header.size();
  auto result = outcome(write_all(file.get(), &header_size, sizeof header_size) &&
                        write_all(file.get(), header.data(), header.size()));
  for (size_t i = 0; result && i < order.size(); ++i)
    result = source(order[i], sink);
  if (result)
    result = outcome(::close(file.release()) == 0);
  if (!result)
    ::unlink(path.c_str());
  return result;
}

expected<void> write_safetensors(const std::filesystem::path& path,
                                 std::span<const named_view> tensors,
                                 const std::map<std::string, std::string>& metadata) {
  std::vector<tensor_info> listed;
  for (const auto& [name, tensor] : tensors) {
    SHARDWIRE_CHECK(check_source(tensor));
    listed.push_back({name, tensor.geometry.type, tensor.geometry.shape});
  }
  return write_safetensors(
      path, listed,
      [&](size_t index, const tensor_sink& sink) { return sink(tensors[index].tensor); }, metadata);
}

} // namespace shardwire
