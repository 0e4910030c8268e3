#include "ripstop/job.h"

#include "base/resources.h"
#include "bindings.h"
#include "ripstop/results.h"
#include "transport.h"

namespace ripstop::python {
namespace {

using namespace nb::literals;

using Rows = std::optional<std::vector<std::int64_t>>;
using RawGradient = std::optional<std::pair<std::uintptr_t, Rows>>;
using RawParameter = std::tuple<std::string, std::size_t, std::size_t>;
using RawMetric = std::tuple<std::string, double, double>;
/// The rule, the optimizer, the steps, the addresses of the weights and the moments, and the place.
using RawUpdate = std::tuple<UpdateRule, std::uint32_t, std::uint64_t, std::uintptr_t,
                             std::uintptr_t, std::uintptr_t, std::uint32_t>;

/// Calls a Python object's methods of the same names. The object must outlive this one; holding no
/// reference keeps the two out of a cycle that the garbage collector could not see.
class PythonState : public State, public Splitter {
 public:
  explicit PythonState(nb::handle object) : object_(object) {}

  Snapshot capture() override {
    const nb::gil_scoped_acquire lock;
    return from_raw(nb::cast<RawSnapshot>(object_.attr("capture")()));
  }

  void restore(const Snapshot& snapshot) override {
    const nb::gil_scoped_acquire lock;
    object_.attr("restore")(to_raw(snapshot),
                            snapshot.memory ? std::optional(Lease{snapshot.memory}) : std::nullopt);
  }

  Split survey() override {
    const nb::gil_scoped_acquire lock;
    return nb::cast<Split>(object_.attr("survey")());
  }

  void assign(const std::optional<Assignment>& assignment) override {
    const nb::gil_scoped_acquire lock;
    object_.attr("assign")(nb::cast(assignment, nb::rv_policy::copy));
  }

 protected:
  JobOptions with_splitter(JobOptions options) {
    options.pipeline.splitter = this;
    return options;
  }

 private:
  nb::handle object_;
};

class PythonJob : private PythonState, public Job {
 public:
  PythonJob(Worker& worker, nb::handle state, const JobOptions& options)
      : PythonState(state), Job(worker, *this, with_splitter(options)) {}

  PythonSums sums;
};

Metrics metrics_from(const std::vector<RawMetric>& raw) {
  Metrics metrics;
  for (const auto& [name, value, weight] : raw) metrics.push_back({name, value, weight});
  return metrics;
}

void begin_gradient(PythonJob& job, const std::vector<RawParameter>& raw, nb::handle sums,
                    bool fused) {
  job.sums.object = sums;
  DeviceSums* device_sums = sums.is_none() ? nullptr : &job.sums;
  std::vector<Parameter> parameters;
  parameters.reserve(raw.size());
  for (const auto& [dtype, rows, row_size] : raw)
    parameters.push_back({dtype_named(dtype), rows, row_size});
  const nb::gil_scoped_release unlocked;
  job.begin_gradient(parameters, {device_sums, fused});
}

void submit(PythonJob& job, double weight, const std::vector<RawGradient>& gradients,
            const std::vector<RawMetric>& metrics, const std::vector<RawTensor>& tensors,
            const std::optional<ShardProgress>& shard, double loading_s) {
  Contribution contribution{.weight = weight,
                            .metrics = metrics_from(metrics),
                            .tensors = from_raw(tensors),
                            .shard = shard,
                            .loading_s = loading_s};
  for (const RawGradient& raw : gradients) {
    Gradient& gradient = contribution.gradients.emplace_back();
    if (!raw) continue;
    gradient.form = raw->second ? GradientForm::kSparse : GradientForm::kDense;
    gradient.data = pointer(raw->first);
    if (raw->second) gradient.rows = *raw->second;
  }
  job.submit(contribution);
}

void submit_early(PythonJob& job, double weight, std::size_t parameter, std::uintptr_t gradient) {
  job.submit_early(weight, parameter, {GradientForm::kDense, pointer(gradient)});
}

void hand_on(PythonJob& job, const RawSnapshot& output) {
  job.hand_on(from_raw(output));
}

std::vector<RawSnapshot> confer(PythonJob& job, const std::vector<RawSnapshot>& raw) {
  std::vector<Snapshot> messages;
  messages.reserve(raw.size());
  for (const RawSnapshot& message : raw) messages.push_back(from_raw(message));
  std::vector<RawSnapshot> answers;
  for (const Snapshot& answer : job.confer(messages)) answers.push_back(to_raw(answer));
  return answers;
}

std::pair<std::vector<bool>, bool> update(PythonJob& job, const std::vector<RawUpdate>& raw,
                                          std::optional<double> clip_norm,
                                          std::optional<double> loss_scale) {
  std::vector<ParameterUpdate> updates;
  updates.reserve(raw.size());
  for (const auto& [rule, optimizer, steps, weights, first, second, place] : raw) {
    updates.push_back(
        {floats(weights), rule, optimizer, steps, {floats(first), floats(second)}, place});
  }
  UpdateOutcome outcome = job.update(updates, {clip_norm, loss_scale});
  return {std::move(outcome.applied), outcome.overflowed};
}

std::uintptr_t moment(PythonJob& job, std::size_t parameter, std::size_t index) {
  return reinterpret_cast<std::uintptr_t>(job.moment(parameter, index));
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
  nb::class_<JobOptions>(module, "JobOptions")
      .def(nb::init<std::uint32_t, std::uint64_t, std::uint64_t, Place, std::string, bool,
                    PipelineOptions>(),
           "engines"_a, "seed"_a, "checkpoint_every"_a, "place"_a, "device"_a, "exact"_a,
           "pipeline"_a);
  nb::class_<Step>(module, "Step")
      .def_ro("index", &Step::index)
      .def_ro("epoch", &Step::epoch)
      .def_ro("workers", &Step::workers)
      .def_ro("on_devices", &Step::on_devices)
      .def_ro("begins_epoch", &Step::begins_epoch)
      .def_ro("ends_epoch", &Step::ends_epoch)
      .def_ro("is_last", &Step::is_last)
      .def_ro("before_seed", &Step::before_seed)
      .def_ro("update_seed", &Step::update_seed);
}

void bind_results(nb::module_& module) {
  module.def("restore_checkpoint", [](const std::filesystem::path& directory, nb::handle object) {
    PythonState state(object);
    return restore_checkpoint(directory, state);
  });
  module.def("map_safetensors", [](const std::filesystem::path& file) {
    const Snapshot snapshot = map_safetensors(file);
    return std::pair(to_raw(snapshot.tensors), Lease{snapshot.memory});
  });
  module.def("restore_export", [](const std::filesystem::path& file, nb::handle object) {
    PythonState state(object);
    restore_export(file, state);
  });
}

}  // namespace

void bind_job(nb::module_& module) {
  bind_records(module);
  bind_results(module);
  module.def("keep_freed_memory", &keep_freed_memory);
  module.def("return_freed_memory", &return_freed_memory);
  module.def("seed_after", &seed_after);
  module.def("fingerprint_batches", &Job::fingerprint_batches);

  nb::class_<PythonJob>(module, "Job")
      .def(nb::init<Worker&, nb::handle, const JobOptions&>(), nb::keep_alive<1, 2>())
      .def("begin_steps", &Job::begin_steps, WithoutGil())
      .def("next_step", &Job::next_step, WithoutGil())
      .def("step", &Job::step)
      .def("leave_steps", &Job::leave_steps, WithoutGil())
      .def("stop", &Job::stop, WithoutGil())
      .def("set_result", &Job::set_result)
      .def("result", &Job::result)
      .def("after_seed", &Job::after_seed)
      .def("step_index", &Job::step_index)
      .def("place", &Job::place)
      .def(
          "log_evaluation",
          [](PythonJob& job, const std::vector<RawMetric>& raw) {
            job.log_evaluation(metrics_from(raw));
          },
          WithoutGil())
      .def("begin_gradient", &begin_gradient, "parameters"_a, "sums"_a.none(), "fused"_a)
      .def("begin_evaluation", &Job::begin_evaluation, WithoutGil())
      .def("next_batch", &Job::next_batch, WithoutGil())
      .def("submit", &submit, "weight"_a, "gradients"_a, "metrics"_a, "tensors"_a, "shard"_a.none(),
           "loading_s"_a, WithoutGil())
      .def("next_task", &Job::next_task, WithoutGil())
      .def("hand_on", &hand_on, WithoutGil())
      .def("confer", &confer, WithoutGil())
      .def("submit_early", &submit_early)
      .def("withdraw", &Job::withdraw, WithoutGil())
      .def("has_spare_core", &Job::has_spare_core)
      .def("update_is_shared", &Job::update_is_shared)
      .def("update", &update, "updates"_a, "clip_norm"_a.none(), "loss_scale"_a.none(),
           WithoutGil())
      .def("moment", &moment)
      .def("log_update_path", &Job::log_update_path, WithoutGil())
      .def("upcoming", &Job::upcoming)
      .def("metrics", &metrics)
      .def("tensors", [](const PythonJob& job) { return to_raw(job.tensors()); })
      .def("gradient_weight", &Job::gradient_weight)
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
