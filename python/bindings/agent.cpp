#include "agent/agent.h"

#include <nanobind/stl/chrono.h>

#include "agent/checkup.h"
#include "agent/fork_server.h"
#include "bindings.h"
#include "cluster/control.h"
#include "cluster/host.h"
#include "cluster/run_folder.h"

namespace ripstop::python {
namespace {

std::pair<Outcome, int> run(const RunSettings& settings,
                            const std::vector<std::filesystem::path>& command, bool forks,
                            const nb::callable& on_event, const nb::callable& on_output) {
  const AgentOptions options{
      .settings = settings,
      .command = {command.begin(), command.end()},  // As paths, which need not be UTF-8.
      .forks = forks,
      .on_event =
          [&](std::string_view line, bool recorded) {
            const nb::gil_scoped_acquire lock;
            on_event(to_bytes(line), recorded);
          },
      .on_output =
          [&](std::string_view lines, bool is_error_stream) {
            const nb::gil_scoped_acquire lock;
            on_output(to_bytes(lines), is_error_stream);
          }};
  const nb::gil_scoped_release unlocked;
  const AgentResult result = run_agent(options);
  return {result.outcome, result.signal};
}

/// Python still shuts down as usual, and C's exit handlers run. Only the extensions' last hooks,
/// which come between the two, do not.
void exit_before_leak_checks(int status) {
  static int chosen = 0;
  chosen = status;
  Py_AtExit([] { std::exit(chosen); });  // NOLINT(concurrency-mt-unsafe): as Python itself would.
}

}  // namespace

void bind_agent(nb::module_& module) {
  module.attr("MAX_WORKERS") = kMaxWorkers;
  nb::class_<Rules>(module, "Rules")
      .def_rw("evict_after", &Rules::evict_after, nb::arg().none())
      .def_rw("step_timeout", &Rules::step_timeout, nb::arg().none())
      .def_rw("checkpoint_interval", &Rules::checkpoint_interval)
      .def_rw("min_workers", &Rules::min_workers);
  nb::class_<NetworkSettings>(module, "NetworkSettings")
      .def_rw("listen", &NetworkSettings::listen)
      .def_rw("join", &NetworkSettings::join)
      .def_rw("interface", &NetworkSettings::interface)
      .def_rw("token", &NetworkSettings::token)
      .def_rw("name", &NetworkSettings::name)
      .def_rw("join_timeout", &NetworkSettings::join_timeout)
      .def_rw("hosts", &NetworkSettings::hosts);
  nb::class_<RunSettings>(module, "RunSettings")
      .def(nb::init<>())
      .def_rw("directory", &RunSettings::directory)
      .def_rw("workers", &RunSettings::workers)
      .def_rw("seed", &RunSettings::seed, nb::arg().none())
      .def_rw("threads", &RunSettings::threads, nb::arg().none())
      .def_rw("rules", &RunSettings::rules)
      .def_rw("network", &RunSettings::network)
      .def_rw("keep_checkpoints", &RunSettings::keep_checkpoints);
  module.def("check_settings", &check_settings);
  module.def("run_agent", &run);
  module.def("serve_forks", &serve_forks);
  module.def("exit_before_leak_checks", &exit_before_leak_checks);
  module.def("new_run_folder", &new_run_folder);
  module.def("describe_build", [] { return to_raw(Snapshot{{}, describe_build()}).second; });
  module.def("describe_machine", [] { return to_raw(Snapshot{{}, describe_machine()}).second; });
  module.def("job_status", &job_status, WithoutGil());
  module.def("scale_job", &scale_job, WithoutGil());
  module.def("overrule_job", &overrule_job, WithoutGil());
  module.def("stop_job", [](const std::filesystem::path& directory) {
    if (!stop_job(directory, [] { return PyErr_CheckSignals() == 0; })) throw nb::python_error();
  });
}

}  // namespace ripstop::python
