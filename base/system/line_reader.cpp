#include "shardwire/base/system/line_reader.hpp"

#include <unistd.h>

#include <array>
#include <utility>

namespace shardwire {

line_reader::outcome line_reader::read(int file, const line_handler& each) {
  std::array<char, 64 << 10> chunk;
  auto count = ::read(file, chunk.data(), chunk.size());
  if (count < 0 && (errno == EAGAIN || errno == EINTR))
    return outcome::empty;
  if (count <= 0) {
    finish(each);
    return outcome::ended;
  }
  auto searched = rest_.size();
  rest_.append(chunk.data(), count);
  size_t first = 0;
  for (auto end = rest_.find('\n', searched); end != std::string::npos;
       first = end + 1, end = rest_.find('\n', first))
    each(rest_.substr(first, end - first - (end > first && rest_[end - 1] == '\r' ? 1 : 0)));
  rest_.erase(0, first);
  if (rest_.size() > longest_)
    finish(each);
  return outcome::more;
}

void line_reader::finish(const line_handler& each) {
  if (!rest_.empty())
    each(std::exchange(rest_, {}));
}

} // namespace shardwire
