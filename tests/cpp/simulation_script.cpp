#include "simulation_script.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <stdexcept>

#include "ripstop/errors.h"
#include "simulation_stages.h"

namespace ripstop::simulation {
namespace {

Call random_call(Dice& dice, std::uint32_t job, std::uint32_t engines, bool brief) {
  using Ending = Call::Ending;
  const std::uint32_t batch_size = dice.between(1, 2);
  const std::uint32_t global_batch = batch_size * engines;
  const std::uint32_t samples = dice.between(1, (brief ? 2 : 5) * global_batch);
  return {.job = job,
          .trains = !dice.one_in(4),
          .gathers = dice.one_in(2),
          .training = {.data = {samples, batch_size, {"fingerprint"}},
                       .epochs = dice.one_in(20) ? 0 : dice.between(1, brief ? 1 : 3),
                       .shuffle = !dice.one_in(4),
                       .drop_last = samples >= global_batch && dice.one_in(4)},
          .evaluation = {dice.between(1, 13), dice.between(1, 3)},
          .evaluate_every = dice.among({0U, 0U, 1U, 3U}),
          .repeat_every = dice.among({0U, 0U, 0U, 2U}),
          .ending = dice.among({Ending::kEpochs, Ending::kEpochs, Ending::kEpochs, Ending::kStop,
                                Ending::kBreakAfterUpdate, Ending::kBreakBeforeBatches}),
          .last_step = dice.between(0, 5),
          .fuses = dice.one_in(2)};
}

std::uint64_t number_in(const Snapshot& message) {
  return message.fields.empty() ? 0 : std::stoull(message.fields.at(0).value);
}

/// Of many sizes, so that buffers are used again and replaced.
Snapshot message_of(std::uint64_t number, double weight = 0) {
  return {{},
          {{"number", std::to_string(number)},
           {"weight", std::to_string(weight)},
           {"padding", std::string(number % 700, ' ')}}};
}

JobOptions with_splitter(JobOptions options, Splitter& splitter) {
  options.pipeline.splitter = &splitter;
  return options;
}

/// One of the script's Job objects, with its model.
class Trainer {
 public:
  Trainer(Worker& worker, const JobOptions& options, Surroundings& surroundings)
      : model(options.pipeline.stages),
        at_boundary(model),
        job_(worker, model, with_splitter(options, model)),
        engines_(options.engines),
        surroundings_(surroundings) {}

  /// Makes the call, runs the code that follows it, and returns its result.
  std::uint64_t make(const Call& call, std::uint32_t number) {
    call_ = &call;
    number_ = number;
    prefetched_.clear();
    const std::uint64_t result = call.trains ? train() : evaluate();
    surroundings_.work();
    model.absorb(result ^ job_.after_seed());
    return result;
  }

  Stages model;
  Stages at_boundary;

 private:
  std::uint64_t train() {
    first_step_ = job_.step_index();
    for (Model& part : model.parts) part.uses.assign(call_->training.data.samples, 0);
    job_.begin_steps(call_->training);
    // Only a call that has ended already has a result now.
    if (!job_.result().empty()) return std::stoull(job_.result());
    while (const std::optional<Step> step = next_step()) {
      model.narrow();
      at_boundary = model;
      surroundings_.work();
      const bool broken = ends_by(Call::Ending::kBreakBeforeBatches, step->index);
      try {
        if (!broken) take(*step);
      } catch (const StepVoided&) {
        continue;
      }
      if (broken || ends_by(Call::Ending::kBreakAfterUpdate, step->index)) {
        job_.set_result(std::to_string(model.summary()));
        job_.leave_steps();
        break;
      }
    }
    return std::stoull(job_.result());
  }

  std::optional<Step> next_step() {
    job_.set_result(std::to_string(model.summary()));
    return job_.next_step();
  }

  [[nodiscard]] bool ends_by(Call::Ending ending, std::uint64_t step) const {
    return call_->ending == ending && step == first_step_ + call_->last_step;
  }

  void take(const Step& step) {
    const Total total = gradient(ends_by(Call::Ending::kStop, step.index));
    count_samples(step);
    update(total, step.update_seed);
    if (call_->repeat_every != 0 && step.index % call_->repeat_every == 0) {
      update(gradient(false), step.before_seed);
    }
    if (call_->evaluate_every != 0 && step.index % call_->evaluate_every == 0) {
      model.absorb(evaluate());
    }
  }

  void update(const Total& total, std::uint64_t seed) {
    model.own().update(total, seed);
    if (!model.stage) return;
    const std::vector messages(model.parts.size(), message_of(model.own().digest()));
    for (const Snapshot& theirs : job_.confer(messages)) {
      model.conferred = mix(model.conferred ^ number_in(theirs));
    }
  }

  /// Each micro-batch records its samples as metrics, so the commit says which it holds.
  void count_samples(const Step& step) {
    for (const Metric& metric : job_.metrics()) {
      if (metric.name == "loss") continue;
      model.own().uses.at(std::stoull(metric.name)) += static_cast<std::uint8_t>(metric.weight);
    }
    if (!step.ends_epoch) return;
    const DataOptions& data = call_->training.data;
    const std::uint64_t dropped =
        call_->training.drop_last ? data.samples % (data.batch_size * engines_) : 0;
    if (std::cmp_not_equal(std::ranges::count(model.own().uses, 0), dropped) ||
        std::ranges::max(model.own().uses) > 1) {
      throw std::logic_error("an epoch did not use each sample once");
    }
    std::ranges::fill(model.own().uses, 0);
  }

  /// Prefetches as a loader does, which finds a micro-batch by its seed.
  std::optional<MicroBatch> next_batch() {
    for (const MicroBatch& batch : job_.upcoming(3)) prefetched_[batch.load_seed] = batch.samples;
    std::optional<MicroBatch> batch = job_.next_batch();
    if (batch && prefetched_.contains(batch->load_seed)) {
      batch->samples = prefetched_.at(batch->load_seed);
    }
    return batch;
  }

  /// Computes this worker's part of a pass, and gives each micro-batch's output to `submit`.
  void run_pass(const std::function<void(const MicroBatch&, const Output&)>& submit) {
    if (!model.stage) {
      while (const std::optional<MicroBatch> batch = next_batch()) {
        surroundings_.compute(number_, batch->engine);
        submit(*batch, model.compute(*batch).back());
      }
      return;
    }
    std::map<std::uint32_t, std::uint64_t> inputs;
    while (const std::optional<Task> task = job_.next_task()) {
      const MicroBatch& batch = task->batch;
      surroundings_.compute(number_, batch.engine);
      if (task->first) inputs.clear();
      if (!task->backward) {
        inputs[batch.engine] = number_in(task->received);
        job_.hand_on(message_of(model.forward(*model.stage, batch, inputs[batch.engine])));
        continue;
      }
      std::optional<Output> later;
      if (!task->received.fields.empty()) {
        later = {.weight = std::stod(task->received.fields.at(1).value),
                 .buffer = number_in(task->received)};
      }
      const Output output = model.backward(*model.stage, batch, inputs.at(batch.engine), later);
      job_.hand_on(message_of(output.buffer, output.weight));
      submit(batch, output);
    }
  }

  Total gradient(bool stops) {
    job_.begin_gradient(kParameters, {.fused = call_->fuses});
    run_pass([&](const MicroBatch& batch, const Output& output) {
      if (stops && batch.engine == 0) job_.stop();
      submit_gradients(batch, output);
    });
    surroundings_.work();
    Total total{.loss = loss()};
    std::memcpy(&total.buffer, job_.tensors().at(0).data, sizeof total.buffer);
    for (std::size_t i = 0; i < kParameters.size(); ++i) total.gradients[i] = read_gradient(i);
    if (call_->fuses) model.own().fused.update(job_);
    return total;
  }

  void submit_gradients(const MicroBatch& batch, const Output& output) {
    Contribution contribution{.weight = output.weight,
                              .metrics = {{"loss", output.loss, output.weight}},
                              .tensors = {{"buffer", DType::kUInt64, {}, &output.buffer}}};
    for (const std::uint64_t sample : batch.samples) {
      contribution.metrics.push_back({std::to_string(sample)});
    }
    std::array<std::vector<std::int64_t>, kParameters.size()> rows;
    std::array<std::vector<float>, kParameters.size()> values;
    for (std::size_t i = 0; i < kParameters.size(); ++i) {
      for (const auto& [row, row_values] : output.gradients[i]) {
        if (i == kSparseParameter) rows[i].push_back(row);
        values[i].insert(values[i].end(), row_values.begin(), row_values.end());
      }
      const auto form = rows[i].empty() ? GradientForm::kDense : GradientForm::kSparse;
      contribution.gradients.push_back(
          {values[i].empty() ? GradientForm::kAbsent : form, values[i].data(), rows[i]});
    }
    job_.submit(contribution);
  }

  [[nodiscard]] Rows read_gradient(std::size_t parameter) const {
    Rows gradient;
    if (job_.gradient_form(parameter) == GradientForm::kAbsent) return gradient;
    const std::vector<std::int64_t> rows = job_.gradient_rows(parameter);
    const std::size_t row_size = kParameters[parameter].row_size;
    std::vector<float> values(rows.size() * row_size);
    job_.read_gradient(parameter, values.data());
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const auto row = std::span(values).subspan(i * row_size, row_size);
      gradient[rows[i]].assign(row.begin(), row.end());
    }
    return gradient;
  }

  std::uint64_t evaluate() {
    job_.begin_evaluation(call_->evaluation, call_->gathers);
    run_pass([&](const MicroBatch& /*batch*/, const Output& output) {
      Contribution contribution{.metrics = {{"loss", output.loss, output.weight}}};
      if (call_->gathers) {
        const auto& predictions = output.predictions;
        contribution.tensors = {
            {"predictions", DType::kUInt64, {std::ssize(predictions)}, predictions.data()}};
      }
      job_.submit(contribution);
    });
    surroundings_.work();
    Total total{.loss = loss()};
    if (call_->gathers) {
      const auto bytes = job_.tensors().at(0).bytes();
      total.predictions.resize(bytes.size() / sizeof(std::uint64_t));
      std::memcpy(total.predictions.data(), bytes.data(), bytes.size());
    }
    return total.digest();
  }

  [[nodiscard]] double loss() const { return job_.metrics().at(0).value; }

  Job job_;
  std::uint32_t engines_;
  Surroundings& surroundings_;
  const Call* call_ = nullptr;
  std::uint32_t number_ = 0;
  std::uint64_t first_step_ = 0;
  std::map<std::uint64_t, std::vector<std::uint64_t>> prefetched_;
};

}  // namespace

Script Script::random(Dice& dice) {
  Script script;
  const bool splits = dice.one_in(3);
  script.jobs.resize(dice.among({1U, 1U, 2U}));
  for (JobOptions& job : script.jobs) {
    job = {.engines = dice.among({1U, 2U, 3U, 4U, 5U, 7U, 8U, 8U, 12U, 21U}),
           .seed = dice.roll(),
           .checkpoint_every = dice.among({0U, 0U, 1U, 3U, 100U}),
           .pipeline = {splits ? dice.among({1U, 2U, 2U, 2U, kMostStages}) : 1,
                        static_cast<Schedule>(dice.between(0, 2))}};
  }
  // Ten calls are enough for the end states of some to be forgotten.
  const std::uint32_t calls = dice.one_in(50) ? 0 : dice.among({1U, 1U, 2U, 2U, 3U, 4U, 10U});
  while (script.calls.size() < calls) {
    const auto job = static_cast<std::uint32_t>(dice.roll() % script.jobs.size());
    script.calls.push_back(random_call(dice, job, script.jobs[job].engines, calls > 4));
    Call::Ending& ending = script.calls.back().ending;
    if (script.jobs[job].pipeline.stages > 1) ending = std::min(ending, Call::Ending::kStop);
  }
  return script;
}

bool Script::splits() const {
  return std::ranges::any_of(jobs, [](const JobOptions& job) { return job.pipeline.stages > 1; });
}

void run(const Script& script, Worker& worker, Surroundings& surroundings) {
  std::deque<Trainer> trainers;
  for (const JobOptions& job : script.jobs) trainers.emplace_back(worker, job, surroundings);
  Trainer* current = &trainers.front();
  try {
    std::uint64_t digest = 0;
    for (std::uint32_t number = 0; number < script.calls.size(); ++number) {
      current = &trainers[script.calls[number].job];
      digest = mix(digest ^ current->make(script.calls[number], number));
    }
    for (const Trainer& trainer : trainers) digest = mix(digest ^ trainer.model.digest());
    surroundings.end(digest, worker.is_leader());
    worker.finish();
  } catch (const Dismissed&) {
    throw;
  } catch (const JobFailed&) {
    throw;
  } catch (const std::exception& error) {
    const Snapshot last_good = current->at_boundary.capture();
    worker.fail({.summary = error.what()}, worker.can_save_on_fault() ? &last_good : nullptr);
  }
}

}  // namespace ripstop::simulation
