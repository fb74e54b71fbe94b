// Buffers, handles, scanners and GPUs.

#include "objects.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/mesh/json_values.hpp"
#include "shardwire/transport/cuda/allocation_scanner.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire::python {
namespace {

using buffer_object = own<buffer>;

/// Asks a scanner that is written in Python, through a mailbox, so that the asker needs no GIL.
class python_scanner final : public segment_scanner {
public:
  python_scanner(std::shared_ptr<mailbox> box, bool counts_releases)
      : box_(std::move(box)), counts_releases_(counts_releases) {}

  expected<std::vector<segment>> scan() override {
    SHARDWIRE_TRY(rows, ask("scan").and_then(value_as<std::vector<row>>));
    std::vector<segment> found;
    for (const auto& [address, size, gpu, expandable, backing, granule] : rows) {
      auto where = gpu < 0 ? device{} : device{device_kind::cuda, gpu};
      auto& one = found.emplace_back(segment{reinterpret_cast<std::byte*>(address), size, where,
                                             expandable, backing, granule});
      if (gpu >= 0 && backing == 0)
        one.backing = cuda::backing_of({one.address, one.address + size});
    }
    return found;
  }

  std::optional<uint64_t> release_count() override {
    if (!counts_releases_)
      return std::nullopt;
    auto count = ask("release_count").and_then(value_as<uint64_t>);
    return count ? std::optional{*count} : std::nullopt;
  }

private:
  using row = std::tuple<uintptr_t, size_t, int, bool, uint64_t, size_t>;

  /// Bounded, since the thread that holds the GIL may be waiting for this very scan.
  expected<json> ask(const char* what) { return box_->ask_and_wait(what, std::chrono::seconds{5}); }

  std::shared_ptr<mailbox> box_;
  bool counts_releases_;
};

void bind_handle(nb::module_& core) {
  nb::class_<handle>(core, "Handle")
      .def_static(
          "from_bytes",
          [](const nb::bytes& bytes) { return or_raise(handle::from_bytes(bytes_of(bytes))); })
      .def("to_bytes", [](const handle& self) { return to_bytes(self.to_bytes()); })
      .def_prop_ro("shape", [](const handle& self) { return self.geometry().shape; })
      .def_prop_ro("strides", [](const handle& self) { return self.geometry().strides; })
      .def_prop_ro(
          "dtype",
          [](const handle& self) { return to_text(traits_of(self.geometry().type).torch_name); })
      .def_prop_ro("owner", [](const handle& self) { return to_string(self.owner()); })
      .def("strided", [](const handle& self, dims shape, dims strides, int64_t shift) {
        const auto& old = self.geometry();
        return or_raise(
            self.with({old.type, std::move(shape), std::move(strides), old.offset + shift}));
      });
}

future_object expose(const runtime_object& runtime, const tensor_object& tensor, bool is_writable,
                     const std::string& name, intptr_t stream) {
  buffer_options options{is_writable ? access_rights::read_write : access_rights::read_only,
                         name,
                         {},
                         stream_at(stream)};
  const auto& wire = runtime->wire;
  const auto& memory = is_writable ? writable(tensor) : tensor->memory;
  return wrap(without_gil([&] { return wire.expose(memory, options); }),
              [](buffer made) { return nb::cast(buffer_object{std::move(made)}); });
}

nb::dict dict_of(const transfer_report& report) {
  static const auto keys = [] {
    std::vector<nb::handle> all;
    for (const auto* one : {"bytes_by_transport", "requests", "useful_bytes", "wire_bytes"})
      all.emplace_back(PyUnicode_InternFromString(one));
    return all;
  }();
  nb::dict by_transport;
  for (const auto& [name, bytes] : report.bytes_by_transport)
    by_transport[to_text(name)] = bytes;
  nb::dict all;
  all[keys[0]] = by_transport;
  all[keys[1]] = report.requests;
  all[keys[2]] = report.useful_bytes;
  all[keys[3]] = report.wire_bytes;
  return all;
}

/// Gives the report if it has succeeded already, as a small read does, and else a future of it.
nb::object transfer(const runtime_object& runtime, bool is_write, const handle& remote,
                    const tensor_object& local, std::optional<double> timeout, intptr_t stream) {
  transfer_options options{.timeout = to_duration(timeout), .stream = stream_at(stream)};
  const auto& wire = runtime->wire;
  const auto& memory = is_write ? local->memory : writable(local);
  auto pending = without_gil([&] {
    return is_write ? wire.write(remote, memory, options) : wire.read(remote, memory, options);
  });
  if (pending.done())
    if (auto report = pending.get())
      return dict_of(*report);
  return nb::cast(wrap(pending, dict_of));
}

void set_scanner(const runtime_object& runtime, const mailbox_object* box, bool counts_releases) {
  std::shared_ptr<segment_scanner> scanner;
  if (box != nullptr)
    scanner = std::make_shared<python_scanner>(closing_with_last_copy(**box), counts_releases);
  const auto& wire = runtime->wire;
  or_raise(without_gil([&] { return wire.set_scanner(scanner); }));
}

} // namespace

void bind_transfers(nb::module_& core) {
  using namespace nb::literals;
  bind_handle(core);
  nb::class_<buffer_object>(core, "Buffer")
      .def_prop_ro("handle", [](const buffer_object& self) { return self->handle(); })
      .def("drop",
           [](const buffer_object& self) { without_gil([&open = *self] { open.drop(); }); });
  core.def("expose", expose);
  core.def("transfer", transfer, "runtime"_a, "is_write"_a, "remote"_a, "local"_a,
           "timeout"_a.none(), "stream"_a);
  core.def("set_scanner", set_scanner, "runtime"_a, "box"_a.none(), "counts_releases"_a);
  core.def("use_gpu", [](int index) {
    or_raise(without_gil([index] {
      return device_context::of(device{device_kind::cuda, index})
          .and_then(std::mem_fn(&device_context::make_current));
    }));
  });
  core.def("warm_up_gpu",
           [](int index) { return wrap(without_gil([index] { return warm_up_gpu(index); })); });
  core.def("release_idle_registrations", [](const runtime_object& runtime) {
    or_raise(without_gil([&wire = runtime->wire] { return wire.release_idle_registrations(); }));
  });
}

} // namespace shardwire::python
