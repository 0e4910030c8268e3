#include <algorithm>
#include <limits>

#include "plan/sample_order.h"
#include "plan/seeds.h"
#include "reference_sum.h"
#include "simulation_script.h"
#include "simulation_stages.h"

namespace ripstop::simulation {
namespace {

std::optional<std::vector<float>> mean_row(const std::vector<Output>& outputs,
                                           std::size_t parameter, std::int64_t row, double weight) {
  std::vector<float> mean;
  for (std::size_t column = 0; column < kParameters[parameter].row_size; ++column) {
    std::vector<std::optional<float>> terms(outputs.size());
    for (std::size_t engine = 0; engine < outputs.size(); ++engine) {
      const Output& output = outputs[engine];
      const Rows& rows = output.gradients[parameter];
      if (output.weight == 0 || !rows.contains(row)) continue;
      terms[engine] = static_cast<float>(output.weight) * rows.at(row)[column];
    }
    const std::optional<float> sum = reference_sum(std::move(terms));
    if (!sum) return std::nullopt;
    mean.push_back(*sum / static_cast<float>(weight));
  }
  return mean;
}

/// Returns the total without gradients or predictions, and its weight.
std::pair<Total, double> mean_loss(const std::vector<Output>& outputs) {
  double sum = 0;
  double weight = 0;
  for (const Output& output : outputs) {
    if (output.weight != 0) sum += output.weight * output.loss;
    weight += output.weight;
  }
  return {{.loss = weight != 0 ? sum / weight : std::numeric_limits<double>::quiet_NaN()}, weight};
}

class ReferenceJob {
 public:
  explicit ReferenceJob(const JobOptions& options)
      : model(options.pipeline.stages), options_(options) {}

  [[nodiscard]] std::uint64_t evaluate(const Call& call) const {
    const DataOptions& data = call.evaluation;
    std::vector<Output> outputs;
    for (std::uint64_t sample = 0; sample < data.samples;) {
      MicroBatch batch{.load_seed = seed(SeedUse::kEvaluateLoad, step_, outputs.size()),
                       .compute_seed = seed(SeedUse::kEvaluateCompute, step_, outputs.size())};
      while (sample < data.samples && batch.samples.size() < data.batch_size) {
        batch.samples.push_back(sample++);
      }
      outputs.push_back(model.compute(batch).back());
    }
    Total total = mean_loss(outputs).first;
    for (const Output& output : outputs) {
      if (call.gathers) std::ranges::copy(output.predictions, back_inserter(total.predictions));
    }
    return total.digest();
  }

  /// Returns the call's result.
  std::uint64_t train(const Call& call, std::uint32_t number, std::map<StepKey, double>& losses) {
    const StepsOptions& asked = call.training;
    const DataOptions& data = asked.data;
    const SampleOrder order{data.samples,  data.batch_size, options_.engines,
                            asked.shuffle, asked.drop_last, options_.seed};
    const std::uint64_t per_epoch = order.steps_per_epoch();
    std::uint64_t steps = asked.epochs * per_epoch;
    if (call.ending != Call::Ending::kEpochs) {
      const bool whole = call.ending != Call::Ending::kBreakBeforeBatches;
      steps = std::min<std::uint64_t>(steps, call.last_step + (whole ? 1 : 0));
    }
    for (std::uint64_t i = 0; i < steps; ++i) {
      const Cursor at{step_++, epoch_ + (i / per_epoch), i % per_epoch};
      losses[{number, at.step}] = update(order, at, call.fuses, seed(SeedUse::kUpdate, at.step));
      if (call.repeat_every != 0 && at.step % call.repeat_every == 0) {
        update(order, at, call.fuses, seed(SeedUse::kBeforeBatches, at.step));
      }
      if (call.evaluate_every != 0 && at.step % call.evaluate_every == 0) {
        model.absorb(evaluate(call));
      }
    }
    epoch_ += (steps + per_epoch - 1) / per_epoch;
    return model.summary();
  }

  [[nodiscard]] std::uint64_t after_seed() const { return seed(SeedUse::kAfterCall, step_); }

  Stages model;

 private:
  [[nodiscard]] std::uint64_t seed(SeedUse use, std::uint64_t step,
                                   std::uint64_t engine = 0) const {
    return derive_seed(options_.seed, use, step, engine);
  }

  /// Returns the loss.
  double update(const SampleOrder& order, const Cursor& at, bool fuses, std::uint64_t update_seed) {
    std::vector<std::vector<Output>> by_stage(model.parts.size());
    for (std::uint32_t engine = 0; engine < order.engines_at(at); ++engine) {
      const std::vector<Output> outputs =
          model.compute({engine, order.batch(at, engine), seed(SeedUse::kLoad, at.step, engine),
                         seed(SeedUse::kCompute, at.step, engine)});
      for (std::size_t i = 0; i < outputs.size(); ++i) by_stage[i].push_back(outputs[i]);
    }
    const auto [last, weight] = mean_loss(by_stage.back());
    for (std::size_t i = 0; i < by_stage.size(); ++i) {
      Model& part = model.parts[i];
      part.update(total_of(by_stage[i], last.loss, weight, fuses ? &part.fused : nullptr),
                  update_seed);
      if (by_stage.size() > 1) model.conferred = mix(model.conferred ^ part.digest());
    }
    return last.loss;
  }

  static Total total_of(const std::vector<Output>& outputs, double loss, double weight,
                        FusedWeights* fused) {
    Total total{.loss = loss, .buffer = outputs.front().buffer};
    for (std::size_t i = 0; i < kParameters.size(); ++i) {
      for (std::int64_t row = 0; std::cmp_less(row, kParameters[i].rows); ++row) {
        if (auto mean = mean_row(outputs, i, row, weight)) total.gradients[i][row] = *mean;
      }
      if (fused == nullptr || i == kSparseParameter) continue;
      if (const auto sum = mean_row(outputs, i, 0, 1)) fused->update_plainly(i, *sum, weight);
    }
    return total;
  }

  JobOptions options_;
  std::uint64_t step_ = 0;
  std::uint64_t epoch_ = 0;
};

}  // namespace

Expectation reference(const Script& script) {
  Expectation expected;
  std::vector<ReferenceJob> jobs(script.jobs.begin(), script.jobs.end());
  for (std::uint32_t number = 0; number < script.calls.size(); ++number) {
    const Call& call = script.calls[number];
    ReferenceJob& job = jobs[call.job];
    const std::uint64_t result =
        call.trains ? job.train(call, number, expected.losses) : job.evaluate(call);
    job.model.absorb(result ^ job.after_seed());
    expected.digest = mix(expected.digest ^ result);
  }
  for (const ReferenceJob& job : jobs) expected.digest = mix(expected.digest ^ job.model.digest());
  return expected;
}

}  // namespace ripstop::simulation
