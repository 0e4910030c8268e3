#include "ripstop/pipeline.h"

#include "bindings.h"
#include "plan/partition.h"

namespace ripstop::python {
namespace {

using namespace nb::literals;

void bind_partition(nb::module_& module) {
  nb::enum_<Balance>(module, "Balance")
      .value("TIME", Balance::kTime)
      .value("MEMORY", Balance::kMemory);
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<std::string, bool, double, std::uint64_t, std::uint64_t, std::uint64_t,
                    std::uint64_t>(),
           "name"_a, "can_begin_stage"_a, "time_s"_a, "parameters"_a, "trained_bytes"_a,
           "fixed_bytes"_a, "activation_bytes"_a);
  nb::class_<PartitionGoal>(module, "PartitionGoal")
      .def(nb::init<std::uint32_t, std::uint32_t, Schedule, bool, Balance,
                    std::optional<std::uint64_t>>(),
           "stages"_a, "engines"_a, "schedule"_a, "recompute"_a, "balance"_a,
           "capacity_bytes"_a.none());
  module.def("steady_cuts", &steady_cuts);
  module.def("partition", [](const std::vector<Layer>& layers, const PartitionGoal& goal) {
    return partition(layers, goal);
  });
  module.def("split_of",
             [](const std::vector<Layer>& layers, const std::vector<std::size_t>& firsts,
                const PartitionGoal& goal, std::string layout) {
               return Split{summarise(layers, firsts, goal), std::move(layout)};
             });
}

}  // namespace

void bind_pipeline(nb::module_& module) {
  nb::enum_<Schedule>(module, "Schedule")
      .value("ONE_FORWARD_ONE_BACKWARD", Schedule::kOneForwardOneBackward)
      .value("GPIPE", Schedule::kGPipe)
      .value("SERIAL", Schedule::kSerial);
  nb::class_<PipelineOptions>(module, "PipelineOptions")
      .def(nb::init<>())
      .def(nb::init<std::uint32_t, Schedule>(), "stages"_a, "schedule"_a);
  nb::class_<Split>(module, "Split").def_ro("layout", &Split::layout);
  nb::class_<Assignment>(module, "Assignment")
      .def_ro("stage", &Assignment::stage)
      .def_ro("split", &Assignment::split);
  nb::class_<Task>(module, "Task")
      .def_ro("backward", &Task::backward)
      .def_ro("first", &Task::first)
      .def_ro("batch", &Task::batch)
      .def_prop_ro("received", [](const Task& task) { return to_raw(task.received); });
  bind_partition(module);
}

}  // namespace ripstop::python
