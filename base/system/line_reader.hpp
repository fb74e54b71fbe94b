#pragma once

#include <functional>
#include <string>

namespace shardwire {

/// Cuts what a non-blocking descriptor gives into lines.
class line_reader {
public:
  enum class outcome : uint8_t { more, empty, ended };

  using line_handler = std::function<void(std::string)>;

  line_reader() = default;

  /// A longer line comes in pieces.
  explicit line_reader(size_t longest) : longest_(longest) {}

  /// One read.
  outcome read(int file, const line_handler& each);

  /// Hands over a last line that has no end.
  void finish(const line_handler& each);

private:
  size_t longest_ = 64 << 10;
  std::string rest_;
};

} // namespace shardwire
