#include "services/sync/cast.hpp"

#include <fmt/ranges.h>

#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

void with_elements(const view& tensor, auto use) {
  auto count = static_cast<size_t>(tensor.geometry.elements());
  if (tensor.geometry.type == dtype::f32)
    use(std::span{tensor.data<float>(), count});
  else if (tensor.geometry.type == dtype::f64)
    use(std::span{tensor.data<double>(), count});
  else
    use(std::span{tensor.data<int64_t>(), count});
}

weights make_weights(const part& own, bool of_generator) {
  auto kind = own.shareable ? memory_kind::shareable : memory_kind::ordinary;
  weights tensors;
  for (std::string name : {"rows", "columns", "cast"}) {
    dims shape{own.side, own.side};
    dims offset{0, 0};
    size_t dimension = of_generator && name == "columns" ? 1 : 0;
    shape[dimension] /= own.ranks;
    offset[dimension] = own.rank * shape[dimension];
    auto type = of_generator && name == "cast" ? dtype::f64 : dtype::f32;
    tensors.push_back(
        weight::shard_at(name, allocate(kind, type, shape), {own.side, own.side}, offset));
  }
  tensors.push_back({"counter", allocate(kind, dtype::i64, {})});
  return tensors;
}

publisher_options with_counter(publisher_options options) {
  options.replicated = {"counter"};
  return options;
}

} // namespace

void fill(const view& tensor, int64_t value) {
  with_elements(tensor, [&]<class T>(std::span<T> all) {
    std::fill(all.begin(), all.end(), static_cast<T>(value));
  });
}

void change_one_element(const view& tensor) {
  with_elements(tensor, [](auto all) { all[all.size() / 3] += 1; });
}

std::set<int64_t> values_in(const weights& tensors) {
  std::set<int64_t> found;
  for (const auto& one : tensors)
    with_elements(one.memory, [&](auto all) {
      for (size_t i = 0; i < all.size(); ++i)
        if (i == 0 || all[i] != all[i - 1])
          found.insert(static_cast<int64_t>(all[i]));
    });
  return found;
}

int64_t bytes_in(const weights& tensors) {
  int64_t bytes = 0;
  for (const auto& one : tensors)
    bytes += one.memory.geometry.bytes();
  return bytes;
}

trainer::trainer(node_ptr host, publish_mode mode, const part& own, publisher_options options)
    : node(std::move(host)),
      tensors(make_weights(own, false)),
      out(must(node->make_publisher(tensors, mode, with_counter(std::move(options))))) {}

void trainer::step(int64_t version, std::optional<int64_t> value) const {
  must(out.retract().get());
  for (const auto& one : tensors)
    fill(one.memory, value.value_or(version));
  must(out.publish(version).get());
}

generator::generator(node_ptr host, std::vector<publisher_handle> sources, const part& own,
                     subscriber_options options)
    : node(std::move(host)),
      tensors(make_weights(own, true)),
      in(must(node->make_subscriber(std::move(sources), tensors, std::move(options)))) {}

::testing::AssertionResult generator::gets(const future<int64_t>& pull, int64_t version,
                                           std::optional<int64_t> value) const {
  auto result = pull.get(60s);
  if (!result)
    return ::testing::AssertionFailure() << to_string(result.error());
  auto found = values_in(tensors);
  if (*result != version || in.version() != version || found != std::set{value.value_or(version)})
    return ::testing::AssertionFailure()
           << fmt::format("it gave {}, holds {}, and has the values {}", *result,
                          in.version().value_or(-1), found);
  return ::testing::AssertionSuccess();
}

} // namespace shardwire::test
