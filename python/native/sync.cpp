// Publishers, subscribers and streams.

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "objects.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/mesh/json_values.hpp"
#include "shardwire/services/sync/listing.hpp"
#include "shardwire/tensor/limits.hpp"

namespace shardwire::python {
namespace {

using namespace nb::literals;

using globs = std::vector<std::string>;
using weight_list = own<weights>;
using publisher_object = own<publisher>;
using checkpoint_object = own<checkpoint_source>;
using subscriber_object = own<subscriber>;
using stream_object = own<weight_stream>;

/// Each placement is a dimension and a split factor, or nothing for a replica.
using cuts = std::vector<std::optional<std::pair<int64_t, int64_t>>>;

expected<weight> placed(std::string name, const view& memory, const dims& shape,
                        const dims& mesh_sizes, const cuts& given, int64_t rank) {
  mesh_shape mesh{globs(mesh_sizes.size(), "mesh"), mesh_sizes};
  placements how;
  for (const auto& one : given)
    how.push_back(one ? placement::strided_shard(one->first, one->second) : placement::replicate());
  if (auto fits = check_placements(shape, mesh, how); !fits)
    return fail_tensor(errc::plan, name, "{}", fits.error().cause);
  auto part = *shard_of(shape, mesh, how, rank);
  if (element_count(part.shape) == 0 && memory.geometry.elements() == 0)
    return weight{std::move(name), memory.with(geometry::dense(memory.geometry.type, part.shape)),
                  shape, part};
  if (part.shape != memory.geometry.shape)
    return fail_tensor(
        errc::plan, name,
        "its placements give this rank {}, and it holds {}; describe it with LocalShard",
        to_string(part.shape), to_string(memory.geometry.shape));
  return weight{std::move(name), memory, shape, part};
}

/// `pointer` is the address at which the tensor `owner` has its pointer to a counter, and `offset`
/// is the place of the number in that. Both come from a probe of PyTorch's own objects.
void set_write_counter(const weight_list& self, size_t index, nb::object owner, uintptr_t pointer,
                       size_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has only the number.
  if (const auto* counter = *reinterpret_cast<const std::byte* const*>(pointer))
    self->at(index).write_counter = {
        with_release_under_gil(std::make_shared<nb::object>(std::move(owner))),
        reinterpret_cast<const uint32_t*>(counter + offset)};
}

std::optional<uint32_t> write_count(const weight_list& self, size_t index) {
  const auto& counter = self->at(index).write_counter;
  return counter ? std::optional{*counter} : std::nullopt;
}

void bind_weights(nb::module_& core) {
  nb::class_<weight_list>(core, "Weights")
      .def_static("empty", [] { return weight_list{{}}; })
      .def_static("check_count", [](size_t count) { or_raise(check_tensor_count(count)); })
      .def("__len__", [](const weight_list& self) { return self->size(); })
      .def("set_write_counter", set_write_counter)
      .def("write_count", write_count)
      .def("disown",
           [](const weight_list& self) {
             auto nothing = std::make_shared<int>(); // A buffer must have some owner.
             for (auto& one : *self)
               one.memory.owner = nothing;
             release_objects();
           })
      .def("add_whole",
           [](const weight_list& self, std::string name, const tensor_object& tensor) {
             self->push_back({std::move(name), tensor->memory});
           })
      .def("add_box",
           [](const weight_list& self, std::string name, const tensor_object& tensor, dims shape,
              dims offset) {
             self->push_back(weight::shard_at(std::move(name), tensor->memory, std::move(shape),
                                              std::move(offset)));
           })
      .def("add_placed", [](const weight_list& self, std::string name, const tensor_object& tensor,
                            const dims& shape, const dims& mesh, const cuts& how, int64_t rank) {
        self->push_back(or_raise(placed(std::move(name), tensor->memory, shape, mesh, how, rank)));
      });
}

publisher_object make_publisher(const runtime_object& runtime, const weight_list& first,
                                bool is_read_again, bool is_snapshot,
                                const std::optional<std::string>& type, globs replicated, int slots,
                                std::string name, std::optional<double> max_hold, globs wide,
                                globs rounded, std::string run, bool deltas) {
  publisher_options options{
      .type = type ? std::optional{or_raise(parse_dtype(*type))} : std::nullopt,
      .replicated = std::move(replicated),
      .slots = slots,
      .name = std::move(name),
      .max_hold = to_duration(max_hold),
      .wide = std::move(wide),
      .rounded = std::move(rounded),
      .run = std::move(run),
      .deltas = deltas};
  // A function is called only now, since later versions come with their weights.
  auto source = is_read_again ? weight_source{[&all = *first] { return expected<weights>{all}; }}
                              : weight_source{*first};
  auto mode = is_snapshot ? publish_mode::snapshot : publish_mode::zero_copy;
  const auto& wire = runtime->wire;
  return publisher_object{
      or_raise(without_gil([&] { return wire.make_publisher(std::move(source), mode, options); }))};
}

void bind_publisher(nb::module_& core) {
  using self_type = const publisher_object&;
  nb::class_<own<checked_weights>> checked{core, "CheckedWeights"};
  nb::class_<publisher_object>(core, "Publisher")
      .def_static("make", make_publisher, "runtime"_a, "first"_a, "is_read_again"_a,
                  "is_snapshot"_a, "dtype"_a.none(), "replicated"_a, "slots"_a, "name"_a,
                  "max_hold"_a.none(), "wide"_a, "rounded"_a, "run"_a, "deltas"_a)
      .def_prop_ro("handle", [](self_type self) { return to_bytes(self->handle().to_bytes()); })
      .def("check",
           [](self_type self, const weight_list& now) {
             return own{
                 or_raise(without_gil([&open = *self, &all = *now] { return open.check(all); }))};
           })
      .def(
          "publish",
          [](self_type self, int64_t version, const own<checked_weights>* now,
             const globs& unchanged, intptr_t stream, nb::object owner) {
            const auto& open = *self;
            auto tensors = now != nullptr ? **now : nullptr;
            auto kept = with_release_under_gil(std::make_shared<nb::object>(std::move(owner)));
            return wrap(without_gil([&] {
              return open.publish(tensors, version, unchanged, stream_at(stream), std::move(kept));
            }));
          },
          "version"_a, "now"_a.none(), "unchanged"_a, "stream"_a, "owner"_a)
      .def("retract", [](self_type self) { return wrap(self->retract()); })
      .def("close", [](self_type self) { return wrap(self->close()); });
  core.def("named_publisher", [](const std::string& address, const std::string& name) {
    return to_bytes(publisher_handle::named(or_raise(peer_id::parse(address)), name).to_bytes());
  });
  core.def("describe_publisher", [](const nb::bytes& bytes) {
    return to_string(or_raise(publisher_handle::from_bytes(bytes_of(bytes))).owner);
  });
}

checkpoint_object open_checkpoint(const runtime_object& runtime, const nb::bytes& path,
                                  std::string name, std::string run) {
  std::filesystem::path place{bytes_of(path)};
  checkpoint_options options{std::move(name), std::move(run)};
  const auto& wire = runtime->wire;
  return checkpoint_object{
      or_raise(without_gil([&] { return wire.open_checkpoint(place, options); }))};
}

void bind_checkpoint_source(nb::module_& core) {
  using self_type = const checkpoint_object&;
  nb::class_<checkpoint_object>(core, "CheckpointSource")
      .def_static("open", open_checkpoint)
      .def_prop_ro("handle", [](self_type self) { return to_bytes(self->handle().to_bytes()); })
      .def("close", [](self_type self) { return wrap(self->close()); });
}

std::vector<publisher_handle> handles_of(const std::vector<nb::bytes>& sources) {
  std::vector<publisher_handle> all;
  all.reserve(sources.size());
  for (const auto& one : sources)
    all.push_back(or_raise(publisher_handle::from_bytes(bytes_of(one))));
  return all;
}

/// The hook answers with nothing, or with the tensor, the cause and the kind of a refusal.
expected<void> outcome_of_hook(const json& answer) {
  if (answer.is_null())
    return {};
  auto kind = answer.at(2) == "plan" ? errc::plan : errc::invalid_argument;
  return fail_tensor(kind, answer.at(0).get<std::string>(), "{}", answer.at(1).get<std::string>());
}

/// Python answers with a list that has a name, or None, for each name.
renamer renamer_of(const mailbox_object* rename) {
  if (rename == nullptr)
    return {};
  return [box = closing_with_last_copy(**rename)](const std::vector<std::string>& names) {
    return box->ask_and_wait(names).map([](const json& answer) {
      std::vector<std::optional<std::string>> given;
      for (const auto& one : answer)
        given.push_back(one.is_null() ? std::nullopt : std::optional{one.get<std::string>()});
      return given;
    });
  };
}

/// Globs with the names of their formats, and the fused layers unless they are the usual ones.
using quantising =
    std::pair<std::vector<std::pair<std::string, std::string>>, std::optional<fused_layers>>;

void set_quantising(auto& options, const quantising& given) {
  for (const auto& [glob, format] : given.first)
    options.quantize.push_back({glob, or_raise(parse_quant_format(format))});
  options.fused = given.second.value_or(options.fused);
}

nb::tuple as_row(const auto& tensor) {
  return nb::make_tuple(to_text(tensor.name), to_text(traits_of(tensor.type).torch_name),
                        tensor.shape);
}

/// The rows of the stored tensors, and the shape of a block, in which 0 is a whole row.
nb::tuple describe_quantised(const std::string& name, const dims& shape,
                             const std::string& format_name) {
  const auto& format = traits_of(or_raise(parse_quant_format(format_name)));
  nb::list rows;
  for (const auto& one : or_raise(stored_tensors(name, shape, format.format)))
    rows.append(as_row(one));
  return nb::make_tuple(rows, nb::make_tuple(format.block_rows, format.block_columns));
}

subscriber_object make_subscriber(
    const runtime_object& runtime, const std::vector<nb::bytes>& sources, const weight_list& live,
    globs ignore, const mailbox_object& hook, globs hook_changes, bool relay,
    const std::optional<std::tuple<std::string, int64_t, int64_t>>& group,
    const mailbox_object* rename, const quantising& quantize) {
  subscriber_options options{std::move(ignore), {}, std::move(hook_changes), relay};
  set_quantising(options, quantize);
  options.rename = renamer_of(rename);
  if (group)
    options.group = std::make_from_tuple<subscriber_group>(*group);
  options.hook = [box = closing_with_last_copy(*hook)](int64_t version) {
    return box->ask_and_wait(version).and_then(outcome_of_hook);
  };
  auto handles = handles_of(sources);
  const auto& wire = runtime->wire;
  const auto& tensors = *live;
  return subscriber_object{or_raise(
      without_gil([&] { return wire.make_subscriber(handles, tensors, std::move(options)); }))};
}

/// Starts an operation without the GIL, since marking a stream may wait for the GPU's driver.
/// Dropping a subscriber or its future cancels nothing.
template <class... Parameters, class... Arguments>
future_object start(const subscriber& open,
                    future<int64_t> (subscriber::*operation)(Parameters...) const,
                    const Arguments&... arguments) {
  auto pending = without_gil([&] { return (open.*operation)(arguments...); });
  pending.on_done([open](const auto&) {});
  return wrap(pending);
}

nb::object as_dict(const pull_report& report) {
  json all = report.moved;
  all.update({{"packed_bytes", report.packed_bytes},
              {"relayed_bytes", report.relayed_bytes},
              {"skipped_bytes", report.skipped_bytes},
              {"patched_bytes", report.patched_bytes},
              {"delta_bytes", report.delta_bytes},
              {"plans", report.plans},
              {"attempts", report.attempts}});
  return to_python(all);
}

void bind_subscriber(nb::module_& core) {
  using self_type = const subscriber_object&;
  using number = std::optional<int64_t>;
  using seconds = std::optional<double>;
  nb::class_<subscriber_object>(core, "Subscriber")
      .def_static("make", make_subscriber, "runtime"_a, "sources"_a, "live"_a, "ignore"_a, "hook"_a,
                  "hook_changes"_a, "relay"_a, "group"_a.none(), "rename"_a = nb::none(),
                  "quantize"_a = quantising{})
      .def(
          "pull",
          [](self_type self, number version, seconds timeout, intptr_t stream) {
            return start(*self, &subscriber::pull, version, to_duration(timeout),
                         stream_at(stream));
          },
          "version"_a.none(), "timeout"_a.none(), "stream"_a)
      .def(
          "stage",
          [](self_type self, number version, seconds timeout) {
            return start(*self, &subscriber::stage, version, to_duration(timeout));
          },
          "version"_a.none(), "timeout"_a.none())
      .def(
          "available",
          [](self_type self, number newer_than, seconds timeout) {
            return start(*self, &subscriber::available, newer_than, to_duration(timeout));
          },
          "newer_than"_a.none(), "timeout"_a.none())
      .def(
          "verify",
          [](self_type self, seconds timeout, intptr_t stream) {
            return start(*self, &subscriber::verify, to_duration(timeout), stream_at(stream));
          },
          "timeout"_a.none(), "stream"_a)
      .def("commit",
           [](self_type self, intptr_t stream) {
             return start(*self, &subscriber::commit, stream_at(stream));
           })
      .def_prop_ro("version", [](self_type self) { return self->version(); })
      .def("last_pull", [](self_type self) { return as_dict(self->last_pull()); })
      .def("set_sources",
           [](self_type self, const std::vector<nb::bytes>& sources) {
             or_raise(self->set_sources(handles_of(sources)));
           })
      .def("invalidate", [](self_type self) { return wrap(self->invalidate()); })
      .def("close", [](self_type self) { return wrap(self->close()); });
}

future_object list_offered(const runtime_object& runtime, const std::vector<nb::bytes>& sources,
                           std::optional<double> timeout, bool by_layer) {
  auto pending = runtime->wire.list_offered(handles_of(sources), to_duration(timeout));
  return wrap(pending, [by_layer](std::vector<offered_tensor> all) {
    if (by_layer)
      sync::sort_by_layer(all);
    nb::list rows;
    for (const auto& one : all)
      rows.append(as_row(one));
    return rows;
  });
}

/// On the host, for a `gpu` of -1.
future_object open_stream(
    const runtime_object& runtime, const std::vector<nb::bytes>& sources,
    std::optional<int64_t> version, globs ignore, const mailbox_object* rename,
    const std::optional<std::vector<std::tuple<std::string, dims, dims>>>& parts, int gpu,
    std::optional<double> timeout, const quantising& quantize) {
  stream_options options{version, std::move(ignore), renamer_of(rename)};
  set_quantising(options, quantize);
  if (parts) {
    options.parts.emplace();
    for (const auto& [name, offset, shape] : *parts)
      options.parts->push_back({name, {offset, shape}});
  }
  options.device = gpu < 0 ? device{} : device{device_kind::cuda, gpu};
  options.timeout = to_duration(timeout);
  auto handles = handles_of(sources);
  const auto& wire = runtime->wire;
  return wrap(without_gil([&] { return wire.stream(handles, std::move(options)); }),
              [](const weight_stream& made) { return nb::cast(stream_object{made}); });
}

nb::object as_pair(const std::optional<streamed_tensor>& next) {
  if (!next)
    return nb::none();
  return nb::make_tuple(to_text(next->name), tensor_object{{next->memory}});
}

void bind_stream(nb::module_& core) {
  core.def("describe_quantised", describe_quantised);
  core.def("usual_fused_layers", usual_fused_layers);
  using self_type = const stream_object&;
  nb::class_<stream_object>(core, "WeightStream")
      .def_static("open", open_stream, "runtime"_a, "sources"_a, "version"_a.none(), "ignore"_a,
                  "rename"_a.none(), "parts"_a.none(), "gpu"_a, "timeout"_a.none(), "quantize"_a)
      .def_prop_ro("version", [](self_type self) { return self->version(); })
      .def("next", [](self_type self) { return wrap(self->next(), as_pair); })
      .def("report", [](self_type self) { return as_dict(self->report()); })
      .def("close", [](self_type self) { return wrap(self->close()); });
}

} // namespace

void bind_sync(nb::module_& core) {
  bind_weights(core);
  bind_publisher(core);
  bind_checkpoint_source(core);
  bind_subscriber(core);
  bind_stream(core);
  core.def("list_offered", list_offered, "runtime"_a, "sources"_a, "timeout"_a = nb::none(),
           "by_layer"_a = false);
  core.def("tell", [](const mailbox_object& box, int64_t token) { (*box)->tell(token); });
}

} // namespace shardwire::python
