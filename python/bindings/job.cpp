#include "ripstop/job.h"

#include "bindings.h"

namespace ripstop::python {
namespace {

using namespace nb::literals;

using Rows = std::optional<std::vector<std::int64_t>>;
using RawGradient = std::optional<std::pair<std::uintptr_t, Rows>>;
using RawParameter = std::tuple<std::string, std::size_t, std::size_t>;
using RawMetric = std::tuple<std::string, double, double>;

/// Calls a Python object's `capture` and `restore`. The object must outlive this one; holding no
/// reference keeps the two out of a cycle that the garbage collector could not see.
class PythonState : public State {
 public:
  explicit PythonState(nb::handle object) : object_(object) {}

  Snapshot capture() override {
    const nb::gil_scoped_acquire lock;
    return from_raw(nb::cast<RawSnapshot>(object_.attr("capture")()));
  }

  void restore(const Snapshot& snapshot) override {
    const nb::gil_scoped_acquire lock;
    object_.attr("restore")(to_raw(snapshot));
  }

 private:
  nb::handle object_;
};

class PythonJob : private PythonState, public Job {
 public:
  PythonJob(Worker& worker, nb::handle state, const JobOptions& options)
      : PythonState(state), Job(worker, *this, options) {}
};

void begin_gradient(PythonJob& job, const std::vector<RawParameter>& raw) {
  std::vector<Parameter> parameters;
  parameters.reserve(raw.size());
  for (const auto& [dtype, rows, row_size] : raw)
    parameters.push_back({dtype_named(dtype), rows, row_size});
  job.begin_gradient(parameters);
}

void submit(PythonJob& job, double weight, const std::vector<RawGradient>& gradients,
            const std::vector<RawMetric>& metrics, const std::vector<RawTensor>& tensors) {
  Contribution contribution{.weight = weight, .tensors = from_raw(tensors)};
  for (const RawGradient& raw : gradients) {
    Gradient& gradient = contribution.gradients.emplace_back();
    if (!raw) continue;
    gradient.form = raw->second ? GradientForm::kSparse : GradientForm::kDense;
    gradient.data = pointer(raw->first);
    if (raw->second) gradient.rows = *raw->second;
  }
  for (const auto& [name, value, metric_weight] : metrics) {
    contribution.metrics.push_back({name, value, metric_weight});
  }
  job.submit(contribution);
}

std::vector<RawMetric> metrics(const PythonJob& job) {
  std::vector<RawMetric> means;
  for (const auto& [name, value, weight] : job.metrics()) means.emplace_back(name, value, weight);
  return means;
}

void bind_records(nb::module_& module) {
  nb::enum_<GradientForm>(module, "GradientForm")
      .value("ABSENT", GradientForm::kAbsent)
      .value("DENSE", GradientForm::kDense)
      .value("SPARSE", GradientForm::kSparse);
  nb::class_<DataOptions>(module, "DataOptions")
      .def(nb::init<std::uint64_t, std::uint64_t, std::vector<std::string>>());
  nb::class_<JobOptions>(module, "JobOptions")
      .def(nb::init<std::uint32_t, std::uint64_t, std::uint64_t, std::uint64_t, std::uint64_t>(),
           "engines"_a, "seed"_a, "checkpoint_every"_a, "first_step"_a, "first_epoch"_a);
  nb::class_<Step>(module, "Step")
      .def_ro("index", &Step::index)
      .def_ro("epoch", &Step::epoch)
      .def_ro("ends_epoch", &Step::ends_epoch)
      .def_ro("before_seed", &Step::before_seed)
      .def_ro("update_seed", &Step::update_seed);
  nb::class_<MicroBatch>(module, "MicroBatch")
      .def_ro("engine", &MicroBatch::engine)
      .def_ro("samples", &MicroBatch::samples)
      .def_ro("load_seed", &MicroBatch::load_seed)
      .def_ro("compute_seed", &MicroBatch::compute_seed);
}

}  // namespace

void bind_job(nb::module_& module) {
  bind_records(module);
  module.def("steps_per_epoch", &steps_per_epoch);
  module.def("fingerprint_batches", &Job::fingerprint_batches);

  nb::class_<PythonJob>(module, "Job")
      .def(nb::init<Worker&, nb::handle, const JobOptions&>(), nb::keep_alive<1, 2>())
      .def(
          "begin_steps",
          [](PythonJob& job, const DataOptions& data, std::uint64_t epochs, bool shuffle,
             bool drop_last) { job.begin_steps({data, epochs, shuffle, drop_last}); },
          WithoutGil())
      .def("next_step", &Job::next_step, WithoutGil())
      .def("leave_steps", &Job::leave_steps, WithoutGil())
      .def("stop", &Job::stop, WithoutGil())
      .def("set_result", &Job::set_result)
      .def("result", &Job::result)
      .def("after_seed", &Job::after_seed)
      .def("step_index", &Job::step_index)
      .def("epoch", &Job::epoch)
      .def("begin_gradient", &begin_gradient, WithoutGil())
      .def("begin_evaluation", &Job::begin_evaluation, WithoutGil())
      .def("next_batch", &Job::next_batch, WithoutGil())
      .def("submit", &submit, WithoutGil())
      .def("upcoming", &Job::upcoming)
      .def("metrics", &metrics)
      .def("tensors", [](const PythonJob& job) { return to_raw(job.tensors()); })
      .def("gradient_form", &Job::gradient_form)
      .def("gradient_rows", &Job::gradient_rows)
      .def(
          "read_gradient",
          [](const PythonJob& job, std::size_t parameter, std::uintptr_t out) {
            job.read_gradient(parameter, pointer(out));
          },
          WithoutGil());
}

}  // namespace ripstop::python
