#pragma once

// What the benchmarks run beside Shardwire.

#include <filesystem>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/runtime/process_group.hpp"
#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// Two threads that each `memcpy` half of a shared mapping.
class memcpy_baseline {
public:
  static expected<memcpy_baseline> create(int64_t bytes);

  /// Seconds.
  double run() const;

private:
  view source_;
  view target_;
};

/// PyTorch processes that do the same job with gloo.
class gloo_baseline {
public:
  /// An empty `python` looks for one that has PyTorch. The script's arguments are its rank, a file
  /// in `scratch` for the rendezvous, and `job`.
  static expected<std::unique_ptr<gloo_baseline>> start(std::string python, const char* script,
                                                        int64_t ranks,
                                                        const std::filesystem::path& scratch,
                                                        const std::string& job);

  /// One round, and what the script says of it. The ranks check what arrived.
  expected<json> run();

  const std::string& torch_version() const { return torch_version_; }

private:
  expected<std::string> read_line();

  unique_fd socket_;
  std::unique_ptr<process_group> processes_;
  std::string torch_version_;
};

} // namespace shardwire
