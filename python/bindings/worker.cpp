#include "ripstop/worker.h"

#include <unistd.h>

#include "bindings.h"
#include "coordinator/settings.h"
#include "transport.h"

namespace ripstop::python {
namespace {

using namespace nb::literals;

std::shared_ptr<Worker> share(std::unique_ptr<Worker> worker) {
  if (!worker) return nullptr;
  return {worker.release(), [owner = ::getpid()](Worker* doomed) {
            // A forked child has none of the threads that the destructor would wait for.
            if (::getpid() != owner) return;
            // One of those threads may be waiting for the interpreter's lock.
            std::optional<nb::gil_scoped_release> unlocked;
            if (PyGILState_Check() != 0) unlocked.emplace();
            std::default_delete<Worker>()(doomed);
          }};
}

std::shared_ptr<Worker> standalone(const RunSettings& settings,
                                   std::function<void(nb::bytes, bool)> on_event) {
  const nb::gil_scoped_release unlocked;
  return share(Worker::standalone(
      settings, [on_event = std::move(on_event)](std::string_view line, bool recorded) {
        const nb::gil_scoped_acquire lock;
        on_event(to_bytes(line), recorded);
      }));
}

}  // namespace

void bind_worker(nb::module_& module) {
  nb::enum_<Outcome::Kind>(module, "OutcomeKind")
      .value("FINISHED", Outcome::Kind::kFinished)
      .value("STOPPED", Outcome::Kind::kStopped)
      .value("FAILED", Outcome::Kind::kFailed);
  nb::class_<Outcome>(module, "Outcome")
      .def_ro("kind", &Outcome::kind)
      .def_ro("message", &Outcome::message);
  nb::enum_<Fault::Kind>(module, "FaultKind")
      .value("EXCEPTION", Fault::Kind::kException)
      .value("MISMATCH", Fault::Kind::kMismatch)
      .value("EXIT", Fault::Kind::kExit);

  nb::class_<Worker>(module, "Worker")
      .def_static(
          "from_agent", [] { return share(Worker::from_agent()); }, WithoutGil())
      .def_static("standalone", &standalone)
      .def_prop_ro("seed", &Worker::seed)
      .def_prop_ro("slot", &Worker::slot)
      .def_prop_ro("networked", &Worker::networked)
      .def_prop_ro("scratch", &Worker::scratch)
      .def_prop_ro("calls", &Worker::calls)
      .def_prop_ro("threads", &Worker::threads)
      .def_prop_ro("can_save_on_fault", &Worker::can_save_on_fault)
      .def(
          "set_environment",
          [](Worker& worker, const RawFields& fields) { worker.set_environment(from_raw(fields)); })
      .def("set_transport",
           [](Worker& worker, nb::object transport) {
             worker.set_transport(std::make_unique<PythonTransport>(std::move(transport)));
           })
      .def("threads_for", &Worker::threads_for)
      .def("want_monitor", &Worker::want_monitor, WithoutGil())
      .def_prop_ro("is_monitor", &Worker::is_monitor)
      .def("is_leader", &Worker::is_leader)
      .def("leave_on", &Worker::leave_on)
      .def("request_stop", &Worker::request_stop, WithoutGil())
      .def(
          "export_tensors",
          [](Worker& worker, const std::string& name, const RawSnapshot& snapshot) {
            worker.export_tensors(name, from_raw(snapshot));
          },
          WithoutGil())
      .def("export_file", &Worker::export_file, WithoutGil())
      .def("settle", &Worker::settle, WithoutGil())
      .def("finish", &Worker::finish, WithoutGil())
      .def(
          "fail",
          [](Worker& worker, Fault::Kind kind, const std::string& summary,
             const std::string& details, const std::optional<RawSnapshot>& last_good) {
            const Snapshot state = last_good ? from_raw(*last_good) : Snapshot{};
            return worker.fail({kind, summary, details}, last_good ? &state : nullptr);
          },
          "kind"_a, "summary"_a, "details"_a, "last_good"_a.none(), WithoutGil());
}

}  // namespace ripstop::python
