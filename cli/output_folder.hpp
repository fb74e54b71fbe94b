#pragma once

#include <filesystem>
#include <memory>

#include "shardwire/base/error.hpp"

namespace shardwire {

/// A folder whose files appear only when all are complete. Until `commit` they lie in a hidden
/// draft folder, which goes when this object does.
class output_folder {
public:
  /// Refuses a folder that has something in it.
  static expected<std::unique_ptr<output_folder>> reserve(const std::filesystem::path& folder);

  output_folder(const output_folder&) = delete;
  output_folder& operator=(const output_folder&) = delete;
  ~output_folder();

  const std::filesystem::path& draft() const { return draft_; }
  expected<void> commit();

private:
  output_folder() = default;

  std::filesystem::path folder_;
  std::filesystem::path draft_;
  bool existed_ = false;
};

} // namespace shardwire
