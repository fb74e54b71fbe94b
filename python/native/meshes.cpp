// A caller's side of meshes.

#include <unistd.h>

#include <set>

#include "objects.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/gather.hpp"
#include "shardwire/runtime/launch/terminal_text.hpp"
#include "shardwire/runtime/mesh/launch.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire::python {
namespace {

using namespace nb::literals;

using attachment_object = own<attachment>;

template <class Mesh>
nb::object to_object(const Mesh& mesh) {
  return nb::cast(own<Mesh>{mesh});
}

/// Where the mesh's hosts listen, each name or address once.
std::vector<std::string> hosts_of(const mesh_record& record) {
  std::set<std::string> hosts;
  for (const auto& peer : record.keepers.empty() ? record.processes : record.keepers)
    for (const auto& where : peer.endpoints)
      hosts.insert(where.host);
  return {hosts.begin(), hosts.end()};
}

template <class Mesh>
auto bind_basic_mesh(nb::module_& core, const char* name) {
  using self_type = const own<Mesh>&;
  using text = const std::string&;
  return nb::class_<own<Mesh>>(core, name)
      .def_static("from_plain",
                  [](const runtime_object& runtime, nb::handle value) {
                    return to_object(or_raise(Mesh::from_json(runtime->wire, from_python(value))));
                  })
      .def("to_plain", [](self_type self) { return to_python(self->to_json()); })
      .def_prop_ro("name", [](self_type self) { return self->name(); })
      .def_prop_ro("hosts",
                   [](self_type self) { return hosts_of(mesh_access::directory(*self)->record); })
      .def_prop_ro("dimensions", [](self_type self) { return self->shape().names; })
      .def_prop_ro("sizes", [](self_type self) { return self->shape().sizes; })
      .def("slice",
           [](self_type self, text which) { return to_object(or_raise(self->slice(which))); })
      .def("split", [](self_type self, text dimension,
                       text into) { return to_object(or_raise(self->split(dimension, into))); })
      .def("flatten",
           [](self_type self, text as) { return to_object(or_raise(self->flatten(as))); })
      .def("rename", [](self_type self, text from, text to) {
        return to_object(or_raise(self->rename(from, to)));
      });
}

/// One message on its way. Its attachment lives until every callee has answered.
struct sending {
  sending(const runtime_object& runtime, nb::handle value, const attachment_object* packed)
      : office(runtime->attachments),
        arguments(from_python(value)),
        kept(packed != nullptr ? **packed : attachment{}) {
    kept.attach_to(arguments);
    if (arguments.contains("$python")) // So that a large result is freed if this process is lost.
      arguments["caller"] = runtime->wire.address().incarnation;
  }

  future<message> answer_to(const future<json>& asked) const {
    return chain(asked, [office = office, kept = kept](const expected<json>& said) {
      return office->unpack(said);
    });
  }

  std::shared_ptr<attachment_service> office;
  json arguments;
  attachment kept;
};

using ranked_answers = std::vector<std::pair<int64_t, expected<message>>>;

/// Futures of the answers, `each` at a time, in the order in which they come.
std::vector<future<ranked_answers>> call_all(const actor_mesh& mesh, const std::string& endpoint,
                                             const sending& out, int64_t each) {
  struct progress {
    std::mutex mutex;
    std::vector<promise<ranked_answers>> parts;
    size_t next = 0;
    ranked_answers pending;
  };
  auto so_far = std::make_shared<progress>();
  so_far->parts.resize(mesh.size() / each);
  std::vector<future<ranked_answers>> all;
  for (const auto& one : so_far->parts)
    all.push_back(one.get_future());
  auto note = [so_far, each](int64_t rank, const expected<message>& answer) {
    std::lock_guard lock{so_far->mutex};
    so_far->pending.emplace_back(rank, answer);
    if (std::ssize(so_far->pending) == each)
      so_far->parts[so_far->next++].set(std::exchange(so_far->pending, {}));
  };
  mesh.stream(endpoint, out.arguments,
              [note, office = out.office](int64_t rank, const expected<json>& said) {
                office->unpack(said).on_done(std::bind_front(note, rank));
              })
      .on_done([so_far, kept = out.kept](const expected<void>& sent) {
        for (size_t i = 0; !sent && i < so_far->parts.size(); ++i)
          so_far->parts[i].set(unexpected{sent.error()});
      });
  return all;
}

nb::object answers_to_python(const ranked_answers& answers) {
  nb::list all;
  for (const auto& [rank, one] : answers)
    all.append(nb::make_tuple(rank, one ? to_python(*one) : to_exception(one.error())));
  return all;
}

template <class Send>
void def_sender(nb::class_<own<actor_mesh>>& type, const char* name, Send send) {
  type.def(
      name,
      [send](const own<actor_mesh>& self, const runtime_object& runtime,
             const std::string& endpoint, nb::handle value, const attachment_object* packed) {
        return send(*self, endpoint, sending{runtime, value, packed});
      },
      "runtime"_a, "endpoint"_a, "value"_a.none(), "attachment"_a.none());
}

void bind_actor_mesh(nb::module_& core) {
  auto type = bind_basic_mesh<actor_mesh>(core, "ActorMesh");
  type.def("procs", [](const own<actor_mesh>& self) { return to_object(self->procs()); });
  type.def("stop", [](const own<actor_mesh>& self) { return wrap(self->stop()); });
  auto one_answer = [](const message& said) { return to_python(said); };
  using mesh_type = const actor_mesh&;
  using text = const std::string&;
  def_sender(type, "call_one", [=](mesh_type mesh, text endpoint, const sending& out) {
    return wrap(out.answer_to(mesh.call_one(endpoint, out.arguments)), one_answer);
  });
  def_sender(type, "choose", [=](mesh_type mesh, text endpoint, const sending& out) {
    return wrap(out.answer_to(mesh.choose(endpoint, out.arguments)), one_answer);
  });
  def_sender(type, "call", [](mesh_type mesh, text endpoint, const sending& out) {
    return wrap(call_all(mesh, endpoint, out, mesh.size()).front(), answers_to_python);
  });
  def_sender(type, "stream", [](mesh_type mesh, text endpoint, const sending& out) {
    nb::list all;
    for (const auto& one : call_all(mesh, endpoint, out, 1))
      all.append(wrap(one, answers_to_python));
    return all;
  });
  def_sender(type, "broadcast", [](mesh_type mesh, text endpoint, const sending& out) {
    return wrap(mesh.broadcast(endpoint, out.arguments, std::make_shared<attachment>(out.kept)));
  });
}

nb::object summaries_to_python(const std::vector<actor_summary>& all) {
  json by_name = json::object();
  for (const auto& one : all)
    by_name[one.name] = {one.type, one.endpoints};
  return to_python(by_name);
}

void bind_proc_mesh(nb::module_& core) {
  using self_type = const own<proc_mesh>&;
  using text = const std::string&;
  bind_basic_mesh<proc_mesh>(core, "ProcMesh")
      .def(
          "spawn",
          [](self_type self, const runtime_object& runtime, text name, text type, nb::handle value,
             const attachment_object* packed) {
            return wrap(self->spawn(name, type, sending{runtime, value, packed}.arguments),
                        to_object<actor_mesh>);
          },
          "runtime"_a, "name"_a, "type"_a, "value"_a.none(), "attachment"_a.none())
      .def("actors", [](self_type self,
                        text name) { return wrap(self->actors(name), to_object<actor_mesh>); })
      .def("list_actors",
           [](self_type self) { return wrap(self->list_actors(), summaries_to_python); })
      .def("stop",
           [](self_type self, double grace) { return wrap(self->stop(to_duration(grace))); })
      .def_prop_ro("id", [](self_type self) { return mesh_access::directory(*self)->record.id; })
      .def("ready", [](self_type self) { return wrap(self->ready()); })
      .def("refresh", [](self_type self) { return wrap(self->refresh()); })
      .def("states", [](self_type self) { return to_python(json(self->states())); })
      .def("respawn", [](self_type self, double timeout) {
        return wrap(self->respawn(to_duration(timeout)));
      });
}

/// It waits for each line to be shown, as one that prints by itself would.
output_handler showing_through(const mailbox_object& box) {
  return [box = closing_with_last_copy(*box)](const output_line& line) {
    auto text = text_for_stream(line, line.is_error ? STDERR_FILENO : STDOUT_FILENO);
    static_cast<void>(box->ask_and_wait(json::array({text, line.is_error})));
  };
}

expected<launch_options> launch_options_of(const json& given) try {
  launch_options options;
  const std::map<std::string, launcher> launchers{
      {"local", launcher::local}, {"ssh", launcher::ssh}, {"slurm", launcher::slurm}};
  auto chosen = launchers.find(given.at("on"));
  if (chosen == launchers.end())
    return fail(errc::invalid_argument, "on is {}; use local, ssh or slurm", dump(given["on"]));
  options.on = chosen->second;
  given.at("program").get_to(options.program);
  given.at("hosts").get_to(options.hosts);
  given.at("nodes").get_to(options.nodes);
  given.at("launcher_args").get_to(options.launcher_arguments);
  given.at("env").get_to(options.environment);
  given.at("name").get_to(options.name);
  given.at("detach").get_to(options.detach);
  given.at("restarts").get_to(options.restarts);
  given.at("log_dir").get_to(options.log_folder);
  given.at("torch_env").get_to(options.torch_env);
  given.at("bind").get_to(options.bind);
  given.at("keeper").get_to(options.keeper_program);
  if (!given.at("grace").is_null())
    options.grace = to_duration(given["grace"].get<double>());
  options.start_timeout = to_duration(given.at("timeout").get<double>());
  return options;
} catch (const json::exception& problem) {
  return fail(errc::invalid_argument, "an option has the wrong type ({}); see help(spawn_procs)",
              problem.what());
}

attachment_object pack(const runtime_object& runtime,
                       const std::vector<std::pair<const tensor_object*, intptr_t>>& given,
                       bool is_for_other_hosts) {
  std::vector<std::pair<view, gpu_stream>> tensors;
  tensors.reserve(given.size());
  for (auto [tensor, stream] : given)
    tensors.emplace_back((*tensor)->memory, stream_at(stream));
  return attachment_object{or_raise(without_gil(
      [&, &office = *runtime->attachments] { return office.pack(tensors, is_for_other_hosts); }))};
}

} // namespace

void bind_meshes(nb::module_& core) {
  nb::class_<attachment_object>(core, "Attachment")
      .def_static("pack", pack)
      .def("leave_with", [](const attachment_object& self, const runtime_object& runtime,
                            nb::handle value, uint64_t caller) {
        auto answer = from_python(value);
        runtime->attachments->hold_for_pickup(*self, caller).attach_to(answer);
        return to_python(answer);
      });
  bind_actor_mesh(core);
  bind_proc_mesh(core);
  core.def("spawn_procs", [](const runtime_object& runtime, const std::string& mesh,
                             nb::handle given, const mailbox_object& output) {
    auto options = or_raise(launch_options_of(from_python(given)));
    options.on_output = showing_through(output);
    return wrap(spawn_procs(runtime->wire, mesh, std::move(options)), to_object<proc_mesh>);
  });
  core.def(
      "attach",
      [](const runtime_object& runtime, const std::string& name, const mailbox_object* output) {
        auto handler = output != nullptr ? showing_through(*output) : output_handler{};
        return wrap(attach(runtime->wire, name, std::move(handler)), to_object<proc_mesh>);
      },
      "runtime"_a, "name"_a, "output"_a.none());
}

} // namespace shardwire::python
