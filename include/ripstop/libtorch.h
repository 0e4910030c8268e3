// Elastic training for a LibTorch program, on the CPUs of one host. It is compiled in the user's
// build, so the library itself links no PyTorch. docs/cpp.md is the manual.
//
//   int main() {
//     return ripstop::libtorch::run([](ripstop::Worker& worker) {
//       ...
//       ripstop::libtorch::Trainer trainer(worker, *model, optimizer, {.engines = 8});
//       trainer.fit(data, {.batch_size = 32, .epochs = 2},
//                   [&](const auto& batch) { return loss(model(batch.data), batch.target); });
//     });
//   }
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/data/example.h>
#include <torch/data/transforms/stack.h>
#include <torch/version.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ripstop/job.h"
#include "ripstop/libtorch/state.h"
#include "ripstop/program.h"

namespace ripstop::libtorch {

/// `run_worker`, with torch seeded alike in all of the job's processes.
inline int run(const std::function<void(Worker&)>& program) {
  return run_worker([&](Worker& worker) {
    if (worker.networked()) throw UsageError("the LibTorch adapter trains on one host only.");
    torch::manual_seed(worker.seed());
    program(worker);
  });
}

using Batch = torch::data::Example<>;

/// Any torch::data::Dataset of `Example<>`, with or without the transform `Stack`. It refers to
/// that, which must outlive it.
class Data {
 public:
  template <class Dataset>
    requires requires(Dataset& dataset) { dataset.size().value(); }
  Data(Dataset& dataset)  // NOLINT(google-explicit-constructor): it only adapts an argument.
      : size_(dataset.size().value()), load_([&dataset](const std::vector<std::size_t>& samples) {
          return stacked(dataset.get_batch(samples));
        }) {}

  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] Batch load(const std::vector<std::uint64_t>& samples) const {
    return load_({samples.begin(), samples.end()});
  }

 private:
  static Batch stacked(Batch batch) { return batch; }
  static Batch stacked(std::vector<Batch> samples) {
    return torch::data::transforms::Stack<>().apply_batch(std::move(samples));
  }

  std::uint64_t size_;
  std::function<Batch(const std::vector<std::size_t>&)> load_;
};

/// A micro-batch's mean loss.
struct Loss {
  /// `weight` is what the mean is over, if not the samples. With 0 the micro-batch is left out.
  // NOLINTNEXTLINE(google-explicit-constructor): most functions simply return a tensor.
  Loss(torch::Tensor mean, std::optional<double> weight = {})
      : mean(std::move(mean)), weight(weight) {}

  torch::Tensor mean;
  std::optional<double> weight;
};

struct TrainerOptions {
  std::uint32_t engines = 8;
  std::optional<std::uint64_t> seed = {};           ///< By default that of `ripstop run --seed`.
  std::uint64_t checkpoint_every = 0;               ///< In steps; 0 for the end of each epoch.
  std::map<std::string, torch::Tensor> state = {};  ///< Further tensors to carry, in place.
};

struct FitOptions {
  std::uint64_t batch_size = 0;  ///< For each engine.
  std::uint64_t epochs = 1;
  std::uint64_t max_steps = kNoLimit;
  bool shuffle = true;
  bool drop_last = false;
};

/// Carries the model's parameters, buffers and flags, and the optimizer's state and learning rates.
/// It belongs to one thread, and its exceptions must reach `run`.
class Trainer {
 public:
  using Means = std::map<std::string, double>;
  /// Runs on every worker, with the whole batch's gradients and loss. It may depend only on those,
  /// the step and what is carried.
  using Update = std::function<void(const Step& step, double loss)>;

  /// The first three must outlive it.
  Trainer(Worker& worker, torch::nn::Module& model, torch::optim::Optimizer& optimizer,
          const TrainerOptions& options = {})
      : worker_(worker),
        model_(model),
        optimizer_(optimizer),
        state_(model, optimizer, options.state),
        job_(worker, state_, job_options(worker, options)) {
    worker.set_environment({{"PyTorch", TORCH_VERSION},
                            {"instruction set", at::get_cpu_capability()},
                            {"device", "cpu"}});
  }

  /// `loss` runs any number of times on a worker. `update` is by default the optimizer's step.
  /// Afterwards all workers have the weights, and the run folder has them as final.safetensors.
  void fit(const Data& data, const FitOptions& options,
           const std::function<Loss(const Batch&)>& loss, const Update& update = {}) {
    StepsOptions steps{};
    steps.data = describe(data, options.batch_size);
    steps.epochs = options.epochs;
    steps.max_steps = options.max_steps;
    steps.shuffle = options.shuffle;
    steps.drop_last = options.drop_last;
    job_.begin_steps(steps);
    apply_threads();
    while (const std::optional<Step> step = job_.next_step()) {
      compute_gradient(data, loss);
      reseed(step->update_seed);
      if (update) {
        update(*step, job_.metrics().empty() ? NAN : job_.metrics().front().value);
      } else {
        optimizer_.step();
      }
    }
    reseed(job_.after_seed());
    if (!worker_.is_leader()) return;
    detail::Named weights = detail::weights_of(model_);
    worker_.export_tensors("final", {detail::views_of(weights), {{"format", "pt"}}, nullptr});
  }

  /// The means over `data` of what `measure` gives for each batch, the same on all workers, which
  /// must all call it. It restores modes, buffers and the random state, so an update may call it.
  Means evaluate(const Data& data, std::uint64_t batch_size,
                 const std::function<Means(const Batch&)>& measure) {
    const torch::NoGradGuard no_gradients;
    const torch::Tensor random_state = generator().get_state();
    job_.begin_evaluation(describe(data, batch_size), false);
    apply_threads();
    const std::string modes = detail::modes_of(model_);
    const detail::Named buffers = copy_buffers();
    model_.eval();
    while (const std::optional<MicroBatch> batch = job_.next_batch()) {
      Contribution contribution{};
      for (const auto& [name, mean] : measure(load(data, *batch))) {
        contribution.metrics.push_back({name, mean, static_cast<double>(batch->samples.size())});
      }
      job_.submit(contribution);
      set_buffers(buffers);
    }
    detail::set_modes(model_, modes);
    generator().set_state(random_state);
    Means means;
    for (const Metric& metric : job_.metrics()) means[metric.name] = metric.value;
    return means;
  }

  /// Ends `fit` on all workers after this step. Any thread may call it.
  void stop() { job_.stop(); }

 private:
  static JobOptions job_options(const Worker& worker, const TrainerOptions& given) {
    JobOptions options{};
    options.engines = given.engines;
    options.seed = given.seed.value_or(worker.seed());
    options.checkpoint_every = given.checkpoint_every;
    return options;
  }

  static at::Generator generator() { return at::detail::getDefaultCPUGenerator(); }

  static void reseed(std::uint64_t seed) {
    at::Generator own = generator();
    const std::scoped_lock lock(own.mutex());
    own.set_current_seed(seed);
  }

  /// Leaves the generator seeded for computing.
  static Batch load(const Data& data, const MicroBatch& batch) {
    reseed(batch.load_seed);
    Batch loaded = data.load(batch.samples);
    reseed(batch.compute_seed);
    return loaded;
  }

  static DataOptions describe(const Data& data, std::uint64_t batch_size) {
    DataOptions options{data.size(), batch_size, {}, false};
    for (const MicroBatch& sample : Job::fingerprint_batches(data.size())) {
      const Batch batch = load(data, sample);
      detail::Named parts{{"data", batch.data}};
      if (batch.target.defined()) parts["target"] = batch.target;
      options.fingerprint.push_back(digest_of(detail::views_of(parts)));
    }
    return options;
  }

  void apply_threads() const {
    const auto threads = static_cast<int>(worker_.threads().value_or(1));
    if (threads != at::get_num_threads()) at::set_num_threads(threads);
  }

  [[nodiscard]] detail::Named copy_buffers() const {
    detail::Named copies = detail::buffers_of(model_);
    for (auto& [name, buffer] : copies) buffer = buffer.detach().clone();
    return copies;
  }

  void set_buffers(detail::Named values) const { detail::fill(detail::buffers_of(model_), values); }

  void compute_gradient(const Data& data, const std::function<Loss(const Batch&)>& loss) {
    std::vector<torch::Tensor> trained;
    std::vector<Parameter> parameters;
    for (const auto& item : model_.named_parameters()) {
      const torch::Tensor& parameter = item.value();
      if (!parameter.requires_grad()) continue;
      trained.push_back(parameter);
      parameters.push_back({detail::dtype_of(item.key(), parameter), 1,
                            static_cast<std::size_t>(parameter.numel())});
    }
    job_.begin_gradient(parameters);
    const detail::Named buffers = copy_buffers();
    while (const std::optional<MicroBatch> batch = job_.next_batch()) {
      model_.zero_grad();
      submit(*batch, loss(load(data, *batch)), trained);
      set_buffers(buffers);
    }
    model_.zero_grad();
    set_buffers(detail::borrow(job_.tensors()));
    for (std::size_t i = 0; i < trained.size(); ++i) {
      if (job_.gradient_form(i) == GradientForm::kAbsent) continue;
      trained[i].mutable_grad() = torch::empty(trained[i].sizes(), trained[i].options());
      job_.read_gradient(i, trained[i].grad().data_ptr());
    }
  }

  void submit(const MicroBatch& batch, const Loss& loss,
              const std::vector<torch::Tensor>& trained) {
    Contribution contribution{};
    contribution.weight = loss.weight.value_or(static_cast<double>(batch.samples.size()));
    if (contribution.weight != 0) {
      const auto value = loss.mean.item<double>();
      if (!std::isfinite(value)) {
        throw Error("the loss is not finite. Check the samples, or lower the learning rate.");
      }
      contribution.metrics.push_back({"loss", value, contribution.weight});
      loss.mean.backward();
    }
    std::vector<torch::Tensor> lent;
    for (const torch::Tensor& parameter : trained) {
      Gradient& gradient = contribution.gradients.emplace_back();
      if (!parameter.grad().defined()) continue;
      gradient.form = GradientForm::kDense;
      gradient.data = lent.emplace_back(parameter.grad().to_dense().contiguous()).data_ptr();
    }
    detail::Named buffers = batch.engine == 0 ? detail::buffers_of(model_) : detail::Named();
    contribution.tensors = detail::views_of(buffers);
    job_.submit(contribution);
  }

  Worker& worker_;
  torch::nn::Module& model_;
  torch::optim::Optimizer& optimizer_;
  detail::CarriedState state_;
  Job job_;
};

}  // namespace ripstop::libtorch
