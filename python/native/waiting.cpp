// Futures, and the Python side of mailboxes.

#include "objects.hpp"

namespace shardwire::python {
namespace {

using request_object = own<request>;

void bind_future(nb::module_& core) {
  nb::class_<future_object>(core, "Future")
      .def("wait",
           [](const future_object& self, double seconds) {
             auto timeout = to_duration(seconds);
             const auto& wait_for = self->wait_for;
             return wait_for({}) || (seconds > 0 && without_gil([&] { return wait_for(timeout); }));
           })
      .def(
          "cancel",
          [](const future_object& self, std::optional<double> expired_after) {
            self->cancel(expired_after ? detail::timed_out(to_duration(*expired_after))
                                       : error{errc::cancelled, "the operation was cancelled"});
          },
          nb::arg("expired_after").none())
      .def("result", [](const future_object& self) { return self->result(); })
      .def("tell_when_done",
           [](const future_object& self, const mailbox_object& box, int64_t token) {
             self->on_done([box = *box, token] { box->tell(token); });
           });
}

void bind_request(nb::module_& core) {
  nb::class_<request_object>(core, "Request")
      .def("open",
           [](const request_object& self) { return to_python(std::exchange(self->asked, {})); })
      .def("attached", [](const request_object& self) { return mailbox_object{self->attached}; })
      .def(
          "answer",
          [](const request_object& self, nb::handle value) {
            if (self->answer)
              self->answer->set(from_python(value));
          },
          nb::arg("value").none())
      .def("fail", [](const request_object& self, const std::string& kind, const nb::bytes& cause) {
        auto code = errc::actor;
        for (auto other : {errc::invalid_argument, errc::not_found})
          code = kind == to_string(other) ? other : code;
        if (self->answer)
          self->answer->set(unexpected{error{code, std::string{bytes_of(cause)}}});
      });
}

void bind_mailbox(nb::module_& core) {
  nb::class_<mailbox_object>(core, "Mailbox")
      .def_static("open", [] { return mailbox_object{or_raise(mailbox::open())}; })
      .def("fileno", [](const mailbox_object& self) { return (*self)->fd(); })
      .def("close", [](const mailbox_object& self) { (*self)->close(); })
      .def("cancel",
           [](const mailbox_object& self) {
             (*self)->close({errc::cancelled, "the runtime has ended"});
           })
      .def("hear_of_objects_to_release",
           [](const mailbox_object& self) {
             on_objects_to_release([box = *self] { box->tell({}); });
           })
      .def_prop_ro("is_closed", [](const mailbox_object& self) { return (*self)->is_closed(); })
      .def("take", [](const mailbox_object& self) {
        auto& box = **self;
        while (!without_gil([&] { return box.wait(); }))
          if (PyErr_CheckSignals() != 0)
            throw nb::python_error{};
        nb::list all;
        for (auto& one : box.take())
          all.append(request_object{std::move(one)});
        return all;
      });
}

} // namespace

nb::object to_python(const message& whole) {
  nb::list tensors;
  for (const auto& one : whole.tensors)
    tensors.append(tensor_object{{one}});
  return nb::make_tuple(to_python(whole.value), tensors);
}

void bind_waiting(nb::module_& core) {
  bind_future(core);
  bind_request(core);
  bind_mailbox(core);
}

} // namespace shardwire::python
