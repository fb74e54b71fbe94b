#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/tensor/core/box.hpp"
#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// The format's own limit.
inline constexpr size_t max_header_size = 100'000'000;

/// For a packed dtype the last dimension counts whole elements, as in PyTorch, where a file's
/// header counts the numbers in them.
struct tensor_info {
  std::string name;
  dtype type = dtype::u8;
  dims shape;

  int64_t bytes() const { return element_count(shape) * size_of(type); }
};

/// A tensor as a file's header describes it.
struct stored_tensor : tensor_info {
  byte_range position; ///< In the file.
};

/// An open safetensors file. Its reads use no mapping, so that a file cut short later gives an
/// error and not SIGBUS.
class safetensors_file {
public:
  /// Reads the header, and checks it against the file's size.
  static expected<safetensors_file> open(const std::filesystem::path& path);

  /// Also takes a file that ends anywhere after its header.
  static expected<safetensors_file> open_header(const std::filesystem::path& path);

  /// For a reader that has been told where the tensors lie. It lists no tensors and no metadata.
  static expected<safetensors_file> open_data(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const std::vector<stored_tensor>& tensors() const { return tensors_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  int descriptor() const { return file_.get(); }

  /// As it was before the header was read.
  const struct stat& status() const { return status_; }

  /// Reads elements into a view of their shape. Their offset counts from the byte at `position`.
  /// Short rows and transposes pass through a small buffer, to save system calls.
  expected<void> read(int64_t position, const geometry& source, const view& target) const;

  expected<void> read_bytes(int64_t position, std::span<std::byte> target) const;

private:
  expected<void> read_header(int64_t file_size);

  std::filesystem::path path_;
  unique_fd file_;
  int64_t size_ = 0;
  struct stat status_ {};
  std::vector<stored_tensor> tensors_;
  std::map<std::string, std::string> metadata_;
};

struct named_view {
  std::string name;
  view tensor;
};

/// Takes the next elements of a tensor, in row-major order.
using tensor_sink = std::function<expected<void>(const view& elements)>;

/// Hands all the elements of the tensor with this index to the sink.
using tensor_source = std::function<expected<void>(size_t tensor, const tensor_sink& sink)>;

/// Writes a new file. On failure it leaves none. A header that is too long is an `errc::limit`.
expected<void> write_safetensors(const std::filesystem::path& path,
                                 std::span<const tensor_info> tensors, const tensor_source& source,
                                 const std::map<std::string, std::string>& metadata);

/// The same for tensors that are in memory.
expected<void> write_safetensors(const std::filesystem::path& path,
                                 std::span<const named_view> tensors,
                                 const std::map<std::string, std::string>& metadata = {});

} // namespace shardwire
