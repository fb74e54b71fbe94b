#include "shardwire/base/system/log.hpp"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<std::shared_ptr<logger>> logger::create(const std::string& level) {
  if (level != "off" && level != "warn" && level != "info")
    return fail(errc::invalid_argument, "there is no log level '{}'; use off, warn or info", level);
  auto result = std::make_shared<logger>();
  result->sink_ = spdlog::get("shardwire");
  if (!result->sink_) {
    result->sink_ = std::make_shared<spdlog::logger>(
        "shardwire", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    result->sink_->set_pattern("%T.%e shardwire[%P] %l: %v");
    result->sink_->set_level(spdlog::level::from_str(level));
  }
  return result;
}

void logger::info(const std::string& line) {
  sink_->info(line);
}

void logger::warn(const std::string& line) {
  sink_->warn(line);
}

void logger::warn_once(const std::string& topic, const std::string& line) {
  std::unique_lock lock{mutex_};
  bool first = topics_.insert(topic).second;
  lock.unlock();
  first ? warn(line) : info(line);
}

} // namespace shardwire
