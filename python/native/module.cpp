#include <nanobind/stl/map.h>

#include "objects.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/sockets/sockets.hpp"
#include "shardwire/runtime/hosted_runtime.hpp"
#include "shardwire/runtime/member/job_settings.hpp"

namespace shardwire::python {
namespace {

expected<running> start(const std::map<std::string, std::string>& changes, bool is_rank,
                        bool is_for_other_hosts) {
  SHARDWIRE_TRY(options, is_rank ? mesh_settings() : job_settings());
  for (const auto& [key, value] : changes)
    SHARDWIRE_CHECK(options.set(key, value));
  bool may_listen_widely = options.listen == settings{}.listen && options.advertise.empty() &&
                           !changes.contains("listen") && !is_listen_chosen();
  if (is_for_other_hosts && may_listen_widely)
    options.listen = any_address();
  SHARDWIRE_TRY(hosted, hosted_runtime::start(options));
  SHARDWIRE_TRY(attachments, attachment_service::open(hosted->wire, may_listen_widely));
  auto wire = hosted->wire.ref();
  // Only `close` ends it. A process that skips that is about to end anyway.
  return running{wire, attachments, [whole = hosted.release()] { delete whole; }};
}

void bind_runtime(nb::module_& core) {
  nb::class_<runtime_object>(core, "Runtime")
      .def_static("start",
                  [](const std::map<std::string, std::string>& changes, bool is_rank,
                     bool is_for_other_hosts) {
                    return runtime_object{or_raise(
                        without_gil([&] { return start(changes, is_rank, is_for_other_hosts); }))};
                  })
      .def("metrics", [](const runtime_object& self) { return wrap(self->wire.metrics()); })
      .def("close", [](const runtime_object& self) {
        if (auto close = std::exchange(self->close, {}))
          without_gil(close);
      });
}

} // namespace
} // namespace shardwire::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's own.
NB_MODULE(_core, core) {
  using namespace shardwire::python;
  // Daemon threads and forked children keep objects to the end on purpose.
  nb::set_leak_warnings(false);
  core.attr("version") = SHARDWIRE_VERSION;
  core.def("use_errors", use_errors);
  core.def("release_objects", release_objects);
  bind_runtime(core);
  bind_tensors(core);
  bind_waiting(core);
  bind_transfers(core);
  bind_sync(core);
  bind_meshes(core);
  bind_tables(core);
  bind_store(core);
  bind_hosting(core);
}
