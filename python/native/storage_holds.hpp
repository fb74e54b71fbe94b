#pragma once

#include <nanobind/nanobind.h>

namespace shardwire::python {

void bind_storage_holds(nanobind::module_& core);

} // namespace shardwire::python
