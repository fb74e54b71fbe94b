#pragma once

#include <dlfcn.h>

namespace shardwire {

/// Fills in a table from a library, and remembers a function that it lacks.
struct symbol_binder {
  template <class F>
  void operator()(F*& function, const char* name) {
    function = reinterpret_cast<F*>(::dlsym(library, name));
    if (function == nullptr)
      missing = name;
  }

  void* library;
  const char* missing = nullptr;
};

} // namespace shardwire
