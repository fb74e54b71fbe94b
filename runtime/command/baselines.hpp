#pragma once

// What the benchmarks run beside Shardwire.

#include <filesystem>

#include "shardwire/runtime/process_group.hpp"
#include "shardwire/tensor/layout.hpp"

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

/// bench/gloo_reshard.py: four PyTorch processes that do the same reshard.
class gloo_baseline {
public:
  /// An empty `python` looks for one that has PyTorch. Sources shard dimension 0 over two ranks.
  static expected<std::unique_ptr<gloo_baseline>> start(std::string python, const checkpoint& model,
                                                        const layout& target,
                                                        const std::filesystem::path& scratch);

  /// Seconds. The ranks check what arrived.
  expected<double> run();

  const std::string& torch_version() const { return torch_version_; }

private:
  expected<std::string> read_line();

  unique_fd socket_;
  std::unique_ptr<process_group> processes_;
  std::string torch_version_;
};

} // namespace shardwire
