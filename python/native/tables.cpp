// Embedding tables.

#include "objects.hpp"
#include "shardwire/runtime/mesh/json_values.hpp"
#include "shardwire/tensor/tables/table_json.hpp"

namespace shardwire::python {
namespace {

using namespace nb::literals;

using tables_object = own<table_set>;

table_hook hook_through(const std::shared_ptr<mailbox>& box, const char* name) {
  return [box, name](const std::vector<std::string>& changing) {
    return box->ask_and_wait(json::array({name, changing})).map([](const json&) {});
  };
}

tables_object make_tables(const runtime_object& runtime, nb::handle tables, nb::handle plan,
                          int64_t rank, std::optional<int> gpu, int64_t budget,
                          const mailbox_object& hooks) {
  auto all = or_raise(parse_tables(from_python(tables)));
  auto first = or_raise(parse_table_plan(from_python(plan)));
  table_options options{rank, gpu, budget, hook_through(*hooks, "drain"),
                        hook_through(*hooks, "rebuild")};
  const auto& wire = runtime->wire;
  return tables_object{
      or_raise(without_gil([&] { return wire.make_tables(all, first, std::move(options)); }))};
}

nb::list shards_of(const tables_object& self) {
  nb::list all;
  for (const auto& [table, region, memory, states] : or_raise(self->shards())) {
    nb::dict by_name;
    for (const auto& [name, state] : states)
      by_name[to_text(name)] = tensor_object{{state}};
    all.append(nb::make_tuple(to_text(table), region.offset, tensor_object{{memory}}, by_name));
  }
  return all;
}

} // namespace

void bind_tables(nb::module_& core) {
  using self_type = const tables_object&;
  using seconds = std::optional<double>;
  nb::class_<tables_object>(core, "Tables")
      .def_static("make", make_tables, "runtime"_a, "tables"_a, "plan"_a, "rank"_a, "gpu"_a.none(),
                  "budget"_a, "hooks"_a)
      .def_prop_ro("handle", [](self_type self) { return to_bytes(self->handle().to_bytes()); })
      .def("connect",
           [](self_type self, const std::vector<nb::bytes>& handles) {
             std::vector<tables_handle> ranks;
             ranks.reserve(handles.size());
             for (const auto& one : handles)
               ranks.push_back(or_raise(tables_handle::from_bytes(bytes_of(one))));
             or_raise(self->connect(std::move(ranks)));
           })
      .def("shards", shards_of)
      .def(
          "reshard",
          [](self_type self, nb::handle plan, seconds timeout, intptr_t stream,
             std::optional<int64_t> step) {
            auto parsed = parse_table_plan(from_python(plan));
            auto limit = to_duration(timeout);
            return wrap(without_gil([&, &open = *self] {
              return parsed ? open.reshard(*parsed, limit, stream_at(stream), step)
                            : open.refuse(parsed.error(), limit, step);
            }));
          },
          "plan"_a, "timeout"_a.none(), "stream"_a, "step"_a.none())
      .def(
          "refuse",
          [](self_type self, const std::string& cause, seconds timeout,
             std::optional<int64_t> step) {
            return wrap(self->refuse({errc::invalid_argument, cause}, to_duration(timeout), step));
          },
          "cause"_a, "timeout"_a.none(), "step"_a.none())
      .def(
          "settle",
          [](self_type self, std::optional<bool> keeps_new, seconds timeout) {
            auto choice = keeps_new == true ? plan_choice::new_plan : plan_choice::old_plan;
            return wrap(
                self->settle(keeps_new ? choice : plan_choice::by_votes, to_duration(timeout)));
          },
          "keeps_new"_a.none(), "timeout"_a.none())
      .def("status", [](self_type self) { return to_python(json(self->status())); })
      .def("close", [](self_type self) { return wrap(self->close()); });
}

} // namespace shardwire::python
