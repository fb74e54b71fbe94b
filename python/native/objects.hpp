#pragma once

// The classes of `shardwire._core` that several files use. _core.pyi describes all of them.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <caf/error.hpp>

#include "interpreter.hpp"
#include "mailbox.hpp"
#include "values.hpp"

namespace shardwire::python {

/// Only threads with the GIL make and destroy one.
struct tensor_memory {
  explicit(false) tensor_memory(view all, bool is_constant = false)
      : memory(std::move(all)), is_read_only(is_constant) {}
  tensor_memory(const tensor_memory&) = default;
  tensor_memory(tensor_memory&&) = default;
  ~tensor_memory() { release_now(std::move(memory.owner)); }

  view memory;
  bool is_read_only = false;
};

using tensor_object = own<tensor_memory>;
using mailbox_object = own<std::shared_ptr<mailbox>>;

/// Refuses a tensor that is read-only.
const view& writable(const tensor_object& tensor);

inline gpu_stream stream_at(intptr_t address) {
  return {reinterpret_cast<void*>(address)};
}

/// The pair of its value and its tensors.
nb::object to_python(const message& whole);

struct any_future {
  std::function<bool(duration)> wait_for;
  std::function<void(const error&)> cancel;
  std::function<void(std::function<void()>)> on_done;
  std::function<nb::object()> result;
};

using future_object = own<any_future>;

/// `convert` makes the Python value, on the thread that asks for it.
template <class T, class Convert>
future_object wrap(const future<T>& pending, Convert convert) {
  return future_object{{
      [pending](duration timeout) { return pending.wait_for(timeout); },
      pending.weak_cancel(),
      [pending](const auto& callback) { pending.on_done([callback](const auto&) { callback(); }); },
      [=]() -> nb::object {
        if constexpr (std::is_void_v<T>)
          return or_raise(pending.get()), nb::none();
        else
          return convert(or_raise(pending.get()));
      },
  }};
}

/// For nothing, or for whatever converts to JSON.
template <class T>
future_object wrap(const future<T>& pending) {
  return wrap(pending, [](const auto& value) { return to_python(json(value)); });
}

/// A runtime and the actor system that it alone uses.
struct running {
  runtime_ref wire;
  std::shared_ptr<attachment_service> attachments;
  std::function<void()> close;
};

using runtime_object = own<running>;

void bind_tensors(nb::module_& core);
void bind_watches(nb::module_& core);
void bind_waiting(nb::module_& core);
void bind_transfers(nb::module_& core);
void bind_sync(nb::module_& core);
void bind_meshes(nb::module_& core);
void bind_tables(nb::module_& core);
void bind_store(nb::module_& core);
void bind_hosting(nb::module_& core);

} // namespace shardwire::python
