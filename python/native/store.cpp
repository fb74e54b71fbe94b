// The store.

#include <nanobind/stl/tuple.h>

#include "objects.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/runtime/mesh/stores.hpp"
#include "shardwire/services/store/exit_lines.hpp"

namespace shardwire::python {
namespace {

using namespace nb::literals;

using store_object = own<store>;
using texts = std::vector<std::string>;
using seconds = std::optional<double>;
using put_item = std::tuple<std::string, const own<weights>*, const own<weights>*, bool,
                            std::string, std::vector<std::pair<std::string, std::string>>>;
using get_item = std::tuple<std::string, const own<weights>*, texts, texts,
                            std::vector<std::pair<int64_t, int64_t>>>;

future_object put(const store_object& self, const std::vector<put_item>& items, int64_t writers,
                  std::optional<int64_t> version, texts replicated, std::string run,
                  seconds timeout, intptr_t stream) {
  std::vector<put_request> all;
  all.reserve(items.size());
  for (const auto& [key, tensors, replicas, is_spread, format, agreed] : items)
    all.push_back({key, **tensors, is_spread, format, **replicas, {agreed.begin(), agreed.end()}});
  put_options options{writers,           version,       std::move(replicated), to_duration(timeout),
                      stream_at(stream), std::move(run)};
  const auto& open = *self;
  return wrap(without_gil([&] { return open.put_batch(all, options); }));
}

nb::object list_values(const std::vector<stored_value>& values) {
  nb::list all;
  for (const auto& [fetched, version, format] : values) {
    nb::dict tensors;
    for (const auto& [name, memory] : fetched)
      tensors[to_text(name)] = tensor_object{{memory}};
    all.append(nb::make_tuple(tensors, version, to_text(format)));
  }
  return all;
}

future_object get(const store_object& self, const std::vector<get_item>& items, bool stage,
                  seconds timeout, intptr_t stream) {
  std::vector<get_request> all;
  for (const auto& [key, into, fetch, ignore, slice] : items) {
    auto& one = all.emplace_back(get_request{key, **into, fetch, ignore});
    for (auto [begin, end] : slice)
      one.slice.push_back({begin, end});
  }
  get_options options{to_duration(timeout), stream_at(stream), stage};
  const auto& open = *self;
  return wrap(without_gil([&] { return open.get_batch(all, options); }), list_values);
}

nb::object list_usage(const std::vector<expected<volume_usage>>& volumes) {
  nb::list all;
  for (const auto& one : volumes)
    all.append(one ? to_python(json(*one)) : nb::none());
  return all;
}

future_object handle_bytes(const future<store_handle>& pending) {
  return wrap(pending, [](const store_handle& found) { return to_bytes(found.to_bytes()); });
}

} // namespace

void bind_store(nb::module_& core) {
  using self_type = const store_object&;
  core.def("spawn_store", [](const own<proc_mesh>& procs, const std::string& name, int64_t bytes) {
    return handle_bytes(spawn_store(*procs, name, bytes));
  });
  core.def("announce_exit", storage::announce_exit);
  core.def("parse_bytes", [](const std::string& text) { return parse_bytes(text).value_or(-1); });
  core.def("find_store", [](const own<proc_mesh>& procs, const std::string& name) {
    return handle_bytes(find_store(*procs, name));
  });
  nb::class_<store_object>(core, "Store")
      .def_static("open",
                  [](const runtime_object& runtime, const nb::bytes& bytes) {
                    auto volumes = or_raise(store_handle::from_bytes(bytes_of(bytes)));
                    return store_object{or_raise(runtime->wire.open_store(volumes))};
                  })
      .def("home_of", [](self_type self, const std::string& key) { return self->home_of(key); })
      .def("put", put, "items"_a, "writers"_a, "version"_a.none(), "replicated"_a, "run"_a,
           "timeout"_a.none(), "stream"_a)
      .def("get", get, "items"_a, "stage"_a, "timeout"_a.none(), "stream"_a)
      .def(
          "erase",
          [](self_type self, const texts& keys, seconds timeout) {
            return wrap(self->erase(keys, to_duration(timeout)));
          },
          "keys"_a, "timeout"_a.none())
      .def(
          "exists",
          [](self_type self, const std::string& key, seconds timeout) {
            return wrap(self->exists(key, to_duration(timeout)));
          },
          "key"_a, "timeout"_a.none())
      .def(
          "keys",
          [](self_type self, const std::string& prefix, bool skip_lost, seconds timeout) {
            return wrap(self->keys(prefix, skip_lost, to_duration(timeout)));
          },
          "prefix"_a, "skip_lost"_a, "timeout"_a.none())
      .def(
          "usage",
          [](self_type self, seconds timeout) {
            return wrap(self->usage(to_duration(timeout)), list_usage);
          },
          "timeout"_a.none());
}

} // namespace shardwire::python
