#include <fcntl.h>

#include <algorithm>
#include <bit>

#include "shardwire/tensor/copy.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/json.hpp"
#include "shardwire/tensor/safetensors.hpp"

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

expected<std::string> make_header(const std::vector<const named_view*>& tensors,
                                  const std::map<std::string, std::string>& metadata) {
  auto header = json::object();
  if (!metadata.empty())
    header["__metadata__"] = metadata;
  int64_t position = 0;
  for (const auto* entry : tensors) {
    const auto& layout = entry->tensor.geometry;
    SHARDWIRE_CHECK(check_source(entry->tensor));
    if (header.contains(entry->name) || entry->name == "__metadata__")
      return fail_tensor(errc::invalid_argument, entry->name, "the name is taken; rename one");
    auto shape = layout.shape;
    if (auto values = traits_of(layout.type).values; values > 1) {
      if (shape.empty())
        shape.push_back(1);
      shape.back() *= values;
    }
    header[entry->name] = {{"dtype", to_string(layout.type)},
                           {"shape", shape},
                           {"data_offsets", {position, position + layout.bytes()}}};
    position += layout.bytes();
  }
  auto text = dump(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  return text;
}

} // namespace

expected<void> write_safetensors(const std::filesystem::path& path,
                                 std::span<const named_view> tensors,
                                 const std::map<std::string, std::string>& metadata) {
  // The format allows no padding. With the widest elements first, every tensor is aligned anyway.
  std::vector<const named_view*> ordered;
  for (const auto& entry : tensors)
    ordered.push_back(&entry);
  auto alignment = [](const named_view* entry) {
    return std::countr_zero(static_cast<uint64_t>(size_of(entry->tensor.geometry.type)));
  };
  std::stable_sort(ordered.begin(), ordered.end(),
                   [&](const auto* a, const auto* b) { return alignment(a) > alignment(b); });
  SHARDWIRE_TRY(header, make_header(ordered, metadata));

  unique_fd file{::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
  if (!file)
    return fail(errc::io, "cannot create {}: {}; choose a new file in a writable folder",
                path.string(), errno_text(errno));
  uint64_t header_size = header.size();
  bool written = write_all(file.get(), &header_size, sizeof header_size) &&
                 write_all(file.get(), header.data(), header.size());
  for (const auto* entry : ordered)
    written = written && write_tensor(file.get(), entry->tensor);
  if (written && ::close(file.release()) == 0)
    return {};
  auto problem = errno_text(errno);
  ::unlink(path.c_str());
  return fail(errc::io, "cannot write {}: {}; free some space, or choose another folder",
              path.string(), problem);
}

} // namespace shardwire
