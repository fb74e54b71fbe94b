#pragma once

#include <optional>

#include "shardwire/tensor/io/safetensors.hpp"
#include "shardwire/transport/memory/fault_guard.hpp"

namespace shardwire {

/// A file of weights, mapped whole and read-only. Reading it is always safe, but what was read
/// counts only if a `check` after that succeeds.
class mapped_file {
public:
  /// Reads nothing of the file.
  static expected<std::shared_ptr<mapped_file>> of(std::shared_ptr<const safetensors_file> file);

  mapped_file(std::shared_ptr<const safetensors_file> file, address_range mapping);
  mapped_file(const mapped_file&) = delete;
  mapped_file& operator=(const mapped_file&) = delete;
  ~mapped_file();

  std::byte* base() const { return mapping_.begin; }

  /// The file's name, size and time of writing, which are the same on every host that mounts it.
  std::string identity() const;

  /// Fails as `errc::mismatch` if the file has been written since it was opened, and as `errc::io`
  /// if it could not be read. Renaming or deleting it does no harm.
  expected<void> check() const;

private:
  bool is_at_its_path() const;

  std::shared_ptr<const safetensors_file> file_;
  std::filesystem::path path_; ///< Absolute, since the working folder may change.
  address_range mapping_;
  std::optional<fault_guard> guard_;
};

} // namespace shardwire
