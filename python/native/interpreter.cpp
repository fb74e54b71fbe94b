#include "interpreter.hpp"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "values.hpp"

namespace shardwire::python {
namespace {

PyObject* error_types = nullptr;

thread_local bool releases_at_once = false;

struct release_list {
  std::mutex mutex;
  std::vector<std::shared_ptr<void>> objects;
  std::function<void()> wake;
};

} // namespace

void use_errors(const nb::dict& types) {
  error_types = types.inc_ref().ptr();
}

nb::object to_exception(const error& failure) {
  auto shown = failure;
  auto end = std::min(failure.cause.find('\0'), failure.cause.size());
  shown.cause.resize(end);
  auto detail = std::string_view{failure.cause}.substr(std::min(end + 1, failure.cause.size()));
  auto type = nb::borrow<nb::dict>(error_types)[to_text(to_string(failure.code))];
  auto made = type(to_text(to_string(shown)));
  if (!failure.peer.empty())
    made.attr("peer") = to_text(failure.peer);
  if (!failure.tensor.empty())
    made.attr("tensor") = to_text(failure.tensor);
  if (failure.code == errc::mismatch) {
    nb::list names;
    for (const auto& name : failure.tensors)
      names.append(to_text(name));
    if (failure.tensors.empty() && !failure.tensor.empty())
      names.append(to_text(failure.tensor));
    made.attr("tensors") = names;
  }
  if (!detail.empty())
    made.attr("_detail") = to_bytes(detail);
  return made;
}

void raise(const error& failure) {
  auto made = to_exception(failure);
  PyErr_SetObject(made.type().ptr(), made.ptr());
  throw nb::python_error{};
}

duration to_duration(double seconds) {
  if (std::isnan(seconds) || seconds < 0)
    raise({errc::invalid_argument, "a time is negative or NaN; give seconds from 0 up, or None"});
  constexpr double longest = 1e9;
  return std::chrono::ceil<duration>(std::chrono::duration<double>{std::min(seconds, longest)});
}

std::optional<duration> to_duration(std::optional<double> seconds) {
  return seconds ? std::optional{to_duration(*seconds)} : std::nullopt;
}

released_gil::~released_gil() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    // Before 3.14, an ending interpreter unwinds its daemon threads here, which would abort.
    while (true)
      ::pause();
  }
}

std::shared_ptr<void> with_release_under_gil(std::shared_ptr<void> object) {
  auto* address = object.get();
  return {address, [object = std::move(object)](void*) mutable {
            if (std::exchange(releases_at_once, false))
              return object.reset();
            auto& list = of_this_process<release_list>();
            std::lock_guard lock{list.mutex};
            list.objects.push_back(std::move(object));
            if (list.objects.size() == 1 && list.wake)
              list.wake();
          }};
}

void release_now(std::shared_ptr<void> owner) {
  releases_at_once = true;
  owner.reset();
  releases_at_once = false;
}

void release_objects() {
  auto& list = of_this_process<release_list>();
  std::unique_lock lock{list.mutex};
  auto ended = std::exchange(list.objects, {});
  lock.unlock();
}

void on_objects_to_release(std::function<void()> wake) {
  auto& list = of_this_process<release_list>();
  std::lock_guard lock{list.mutex};
  list.wake.swap(wake);
  if (list.wake)
    list.wake();
}

} // namespace shardwire::python
