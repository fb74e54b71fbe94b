#pragma once

// How the C++ core works with the Python interpreter. No thread of Shardwire's ever takes the GIL,
// so a busy or exiting interpreter can neither stall nor deadlock a transfer.
//
// To run Python code, a native thread leaves a request in a `mailbox`, whose eventfd a Python
// thread waits on. Endpoints, hooks, scanners, ranks' output and `await` all work that way.
// Likewise, a tensor that the core lets go of waits on a list until a Python thread releases it.
//
// A transfer can depend on Python in two places: a scan of an allocator's segments, and a reader's
// renaming of its sources' tensors. Both waits end at a deadline.

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>

#include "shardwire/base/async/future.hpp"
#include "shardwire/base/system/forks.hpp"

namespace shardwire::python {

namespace nb = nanobind;

/// `types` has an exception class for each name of an `errc`.
void use_errors(const nb::dict& types);

/// What follows a NUL in the cause becomes the attribute `_detail`.
nb::object to_exception(const error& failure);

[[noreturn]] void raise(const error& failure);

template <class T>
T or_raise(expected<T> result) {
  if (!result)
    raise(result.error());
  if constexpr (!std::is_void_v<T>)
    return std::move(*result);
}

/// Seconds, of which infinity is a long time.
duration to_duration(double seconds);
std::optional<duration> to_duration(std::optional<double> seconds);

/// Lets other Python threads run until the end of a scope.
class released_gil {
public:
  released_gil() : thread_(PyEval_SaveThread()) {}
  released_gil(const released_gil&) = delete;
  ~released_gil();

private:
  PyThreadState* thread_;
};

template <class Work>
auto without_gil(const Work& work) {
  released_gil others_run;
  return work();
}

/// An owner that any thread may let go of. `object` ends in the next `release_objects`.
std::shared_ptr<void> with_release_under_gil(std::shared_ptr<void> object);
void release_objects();

/// Lets go of an owner under the GIL. If it is the last, its object ends at once.
void release_now(std::shared_ptr<void> owner);

/// `wake` runs on any thread, when the list is no longer empty.
void on_objects_to_release(std::function<void()> wake);

/// Holds an object of this process's runtime. A forked child has none of the runtime's threads, so
/// it can neither use such an object nor destroy it.
///
/// In the child, base/system/forks.hpp replaces the copies of the runtime's sockets, which would
/// otherwise hide the parent's death from its peers. The child also gets new arenas of shareable
/// memory, and maps the parent's privately.
template <class T>
class own {
public:
  explicit own(T value) : value_(std::make_unique<T>(std::move(value))) {}
  own(own&&) noexcept = default;

  ~own() {
    if (is_inherited())
      static_cast<void>(value_.release());
  }

  bool is_inherited() const { return fork_depth_ != fork_depth(); }

  T& operator*() const {
    if (is_inherited())
      raise({errc::unavailable,
             "this object belongs to the process that forked this one; use it there, or make "
             "another here"});
    return *value_;
  }

  T* operator->() const { return &**this; }

private:
  std::unique_ptr<T> value_;
  int fork_depth_ = fork_depth();
};

} // namespace shardwire::python
