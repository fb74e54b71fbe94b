#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <vector>

#include "shardwire/base/async/clock.hpp"

namespace shardwire {

/// Spans of time on named tracks, which it writes in the Chrome format that Perfetto opens.
/// Thread-safe.
class timeline {
public:
  static constexpr size_t most_spans = 100'000;

  using details = std::map<std::string, std::string>;

  /// Adds a span that ends now. Past `most_spans` it is only counted, unless `is_essential`.
  void add(const std::string& track, std::string name, moment start, details more = {},
           bool is_essential = false);

  /// Makes the folder if need be. The file's name is `kind`, the time, the host and the process.
  expected<void> write_into(const std::filesystem::path& folder, const std::string& kind) const;

private:
  struct span {
    std::string name;
    moment start;
    moment end;
    details more;
  };

  mutable std::mutex mutex_;
  std::map<std::string, std::vector<span>> tracks_;
  size_t offered_spans_ = 0;
};

} // namespace shardwire
