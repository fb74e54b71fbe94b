#pragma once

// Putting futures together.

#include "shardwire/base/async/future.hpp"
#include "shardwire/base/async/tasks.hpp"
#include "shardwire/runtime/calls/call_results.hpp"

namespace shardwire {

/// A future of the future that `step` makes of the first one's result.
template <class T, class Step>
auto chain(const future<T>& first, const Step& step) {
  using second = decltype(std::declval<std::invoke_result_t<Step, const expected<T>&>>().get());
  promise<typename second::value_type> result;
  first.on_done([result, step](const expected<T>& outcome) {
    step(outcome).on_done([result](const second& last) { result.set(last); });
  });
  return result.get_future();
}

using each_result = std::function<void(size_t index, expected<json>)>;

/// Sets `result` once it has been given every index below `count`.
each_result collect(size_t count, const promise<call_results>& result);

/// Done when all are, with each one's result.
future<call_results> gather(const std::vector<future<json>>& pending);

} // namespace shardwire
