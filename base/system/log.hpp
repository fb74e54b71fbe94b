#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "shardwire/base/error.hpp"

namespace spdlog {
class logger;
}

namespace shardwire {

/// Writes to standard error, or to the application's spdlog logger named "shardwire". Thread-safe.
class logger {
public:
  /// `level` is "off", "warn" or "info".
  static expected<std::shared_ptr<logger>> create(const std::string& level);

  void info(const std::string& line);
  void warn(const std::string& line);

  /// For what may happen to every tensor.
  void warn_once(const std::string& topic, const std::string& line);

private:
  std::shared_ptr<spdlog::logger> sink_;
  std::mutex mutex_;
  std::set<std::string> topics_;
};

} // namespace shardwire
