#include "agent/agent.h"

#include <nanobind/stl/chrono.h>

#include "agent/fork_server.h"
#include "bindings.h"
#include "coordinator/control.h"

namespace ripstop::python {
namespace {

std::pair<Outcome, int> run(const RunSettings& settings,
                            const std::vector<std::filesystem::path>& command,
                            const nb::callable& on_event, const nb::callable& on_output) {
  const auto as_bytes = [](std::string_view text) { return nb::bytes(text.data(), text.size()); };
  const AgentOptions options{
      .settings = settings,
      .command = {command.begin(), command.end()},  // As paths, which need not be UTF-8.
      .forks = true,
      .on_event =
          [&](std::string_view line) {
            const nb::gil_scoped_acquire lock;
            on_event(as_bytes(line));
          },
      .on_output =
          [&](std::string_view lines, bool is_error_stream) {
            const nb::gil_scoped_acquire lock;
            on_output(as_bytes(lines), is_error_stream);
          }};
  const nb::gil_scoped_release unlocked;
  const AgentResult result = run_agent(options);
  return {result.outcome, result.signal};
}

}  // namespace

void bind_agent(nb::module_& module) {
  module.attr("MAX_WORKERS") = kMaxWorkers;
  nb::class_<RunSettings>(module, "RunSettings")
      .def(nb::init<>())
      .def_rw("directory", &RunSettings::directory)
      .def_rw("workers", &RunSettings::workers)
      .def_rw("seed", &RunSettings::seed, nb::arg().none())
      .def_rw("threads", &RunSettings::threads, nb::arg().none())
      .def_rw("evict_after", &RunSettings::evict_after)
      .def_rw("step_timeout", &RunSettings::step_timeout, nb::arg().none())
      .def_rw("checkpoint_interval", &RunSettings::checkpoint_interval)
      .def_rw("keep_checkpoints", &RunSettings::keep_checkpoints);
  module.def("run_agent", &run);
  module.def("serve_forks", &serve_forks);
  module.def("job_status", &job_status, WithoutGil());
  module.def("scale_job", &scale_job, WithoutGil());
  module.def("stop_job", [](const std::filesystem::path& directory) {
    if (!stop_job(directory, [] { return PyErr_CheckSignals() == 0; })) throw nb::python_error();
  });
}

}  // namespace ripstop::python
