#include "ripstop/job.h"

#include <algorithm>
#include <atomic>

#include <fmt/format.h>

#include "checkpoint/safetensors.h"
#include "plan/sample_order.h"
#include "plan/seeds.h"
#include "ripstop/errors.h"
#include "worker/pass.h"
#include "worker/session.h"

namespace ripstop {
namespace {

constexpr std::uint32_t kMaxEngines = 1 << 16;
constexpr std::uint64_t kMaxBatchSize = std::uint64_t{1} << 40;
constexpr std::uint64_t kMaxEvaluationBatches = 1 << 19;

void check_engines(std::uint32_t engines) {
  if (engines == 0 || engines > kMaxEngines) {
    throw UsageError(fmt::format("engines must be from 1 to {}, but is {}.", kMaxEngines, engines));
  }
}

void check_data(std::uint64_t samples, std::uint64_t batch_size) {
  if (samples == 0) throw UsageError("the data set is empty. Check its path and its filters.");
  if (batch_size == 0 || batch_size > kMaxBatchSize) {
    throw UsageError(fmt::format("batch_size must be from 1 to 2**40, but is {}.", batch_size));
  }
}

std::string text_of_flag(bool flag) {
  return flag ? "True" : "False";
}

}  // namespace

std::uint64_t steps_per_epoch(std::uint64_t samples, std::uint64_t batch_size,
                              std::uint32_t engines, bool drop_last) {
  check_engines(engines);
  check_data(samples, batch_size);
  const std::uint64_t steps =
      SampleOrder{samples, batch_size, engines, false, drop_last}.steps_per_epoch();
  if (steps == 0) {
    throw UsageError(fmt::format(
        "drop_last=True leaves no step: the data set has {} samples and a step takes {} "
        "(batch_size={} times engines={}). Lower either, or use drop_last=False.",
        samples, batch_size * engines, batch_size, engines));
  }
  return steps;
}

class Job::Impl {
 public:
  /// The open call to `begin_steps`.
  struct Loop {
    SampleOrder order;
    std::uint64_t first_step = 0;
    std::uint64_t end_step = 0;
    std::optional<Cursor> step;  // The one in progress.
    Proceed place;

    /// Whether the step in progress has its gradient.
    [[nodiscard]] bool committed(const Cursor& next) const { return step != next; }
  };

  Impl(Session& session, State& state, const JobOptions& options)
      : session(session),
        state(state),
        options(options),
        cursor{options.first_step, options.first_epoch, 0},
        memory(session.link()) {}

  /// Enters the script's next call. Returns its record if it has ended already.
  std::optional<Skip> enter(CallKind kind, const DataOptions& data, std::uint64_t epochs,
                            std::vector<Field> settings) {
    if (!number) number = session.next_job_number();
    settings.push_back({"seed", fmt::to_string(options.seed)});
    settings.push_back({"batch_size", fmt::to_string(data.batch_size)});
    settings.push_back({"samples", fmt::to_string(data.samples)});
    auto answer = session.enter({kind, *number, epochs, std::move(settings), data.fingerprint});
    if (auto* skip = std::get_if<Skip>(&answer)) return std::move(*skip);
    if (const Admit& admit = std::get<Admit>(answer); admit.state) {
      session.restore(*admit.state, state);
      cursor = admit.cursor;
    }
    return std::nullopt;
  }

  [[nodiscard]] Request end_request() const {
    return {.purpose = Purpose::kEnd,
            .cursor = cursor,
            .end_step = loop.value().end_step,
            .checkpoint_due = true,
            .result = result};
  }

  [[nodiscard]] Request boundary_request(const Loop& open) const {
    const std::uint64_t every = options.checkpoint_every;
    const bool due = every != 0 ? cursor.step % every == 0 : cursor.step_in_epoch == 0;
    return {.cursor = cursor, .checkpoint_due = due && cursor.step != open.first_step};
  }

  void close_loop() {
    loop.reset();
    looping = false;
  }

  /// Drops the last pass, which must be whole.
  void drop_pass() {
    if (pass && !pass->committed()) {
      throw UsageError(
          "the inner loop was left early, or is still running. Let `for batch in step` run to its "
          "end; job.stop() ends training.");
    }
    pass.reset();
    skipped_evaluation.reset();
  }

  void begin_pass(const Request& request, GradientMemory* gradient_memory) {
    purpose = request.purpose;
    pass.emplace(session, std::get<Plan>(session.arrive(request, state)), gradient_memory);
  }

  [[nodiscard]] MicroBatch training_batch(const Cursor& at, std::uint32_t engine) const {
    return {engine, loop.value().order.batch(at, engine),
            derive_seed(options.seed, SeedUse::kLoad, at.step, engine),
            derive_seed(options.seed, SeedUse::kCompute, at.step, engine)};
  }

  [[nodiscard]] MicroBatch batch_of_pass(std::uint32_t engine) const {
    if (purpose != Purpose::kEvaluate) return training_batch(loop.value().step.value(), engine);
    return {engine, evaluation.batch({}, engine),
            derive_seed(options.seed, SeedUse::kEvaluateLoad, cursor.step, engine),
            derive_seed(options.seed, SeedUse::kEvaluateCompute, cursor.step, engine)};
  }

  void describe_batch(const MicroBatch& batch) {
    session.activity = {
        .place = purpose == Purpose::kEvaluate
                     ? fmt::format("in the evaluation at step {} (batch {})", cursor.step, batch.engine)
                     : fmt::format("in step {} (engine {})", loop.value().step.value().step, batch.engine),
        .engine = batch.engine,
        .samples = batch.samples,
        .first_gradient = purpose == Purpose::kGradient};
  }

  void describe_update() {
    session.activity = {};
    if (loop && loop->step) {
      session.activity.place = fmt::format("in step {}, outside the inner loop", loop->step->step);
    }
  }

  void finish_pass() {
    if (purpose == Purpose::kGradient) cursor = loop.value().order.after(cursor);
    if (purpose == Purpose::kEvaluate && !loop) {
      const std::vector<Tensor>& gathered = pass.value().tensors();
      FixedState record({gathered, {}});
      session.end_call(
          {.purpose = Purpose::kEnd, .cursor = cursor, .checkpoint_due = !gathered.empty()}, record);
    }
  }

  [[nodiscard]] const Pass& committed_pass() const {
    if (!pass || !pass->committed()) throw UsageError("no pass has been committed");
    return *pass;
  }

  /// An evaluation that had ended before this worker came.
  struct SkippedEvaluation {
    Metrics metrics;
    std::shared_ptr<const Buffer> file;
    std::vector<Tensor> tensors;
  };

  Session& session;
  State& state;
  JobOptions options;
  std::optional<std::uint32_t> number;
  Cursor cursor;
  std::string result;
  std::optional<Loop> loop;
  std::atomic<bool> looping = false;  // Whether there is a `loop`, for other threads.

  GradientMemory memory;
  SampleOrder evaluation;
  Purpose purpose = Purpose::kGradient;
  std::optional<Pass> pass;
  std::optional<SkippedEvaluation> skipped_evaluation;
};

Job::Job(Worker& worker, State& state, const JobOptions& options)
    : impl_(std::make_unique<Impl>(*worker.session_, state, options)) {
  check_engines(options.engines);
  worker.threads_for(options.engines);
}

Job::~Job() = default;

std::vector<MicroBatch> Job::fingerprint_batches(std::uint64_t samples) {
  constexpr std::uint64_t kCount = 5;
  std::vector<MicroBatch> batches;
  for (std::uint64_t i = 0; i < std::min(kCount, samples); ++i) {
    const std::uint64_t sample = samples <= kCount ? i : i * (samples - 1) / (kCount - 1);
    batches.push_back({.samples = {sample}, .load_seed = derive_seed(0, SeedUse::kLoad, 0, sample)});
  }
  return batches;
}

void Job::begin_steps(const StepsOptions& options) {
  Impl& job = *impl_;
  const DataOptions& data = options.data;
  const std::uint32_t engines = job.options.engines;
  const std::uint64_t steps = steps_per_epoch(data.samples, data.batch_size, engines, options.drop_last);
  if (job.loop) throw UsageError("this Job's previous loop is still running");
  job.drop_pass();
  // After a call that ended within an epoch, the next one begins a new epoch.
  if (job.cursor.step_in_epoch != 0) job.cursor = {job.cursor.step, job.cursor.epoch + 1, 0};
  const std::uint64_t first_step = job.cursor.step;

  const auto skip = job.enter(CallKind::kSteps, data, options.epochs,
                              {{"engines", fmt::to_string(engines)},
                               {"shuffle", text_of_flag(options.shuffle)},
                               {"drop_last", text_of_flag(options.drop_last)}});
  if (skip) {
    if (skip->file) job.session.restore(*skip->file, job.state);
    job.cursor = skip->cursor;
    job.result = skip->result;
    return;
  }
  job.result.clear();
  job.loop = {.order = {data.samples, data.batch_size, engines, options.shuffle, options.drop_last,
                        job.options.seed},
              .first_step = first_step,
              .end_step = first_step + (options.epochs * steps)};
  job.looping = true;
}

std::optional<Step> Job::next_step() {
  Impl& job = *impl_;
  if (!job.loop) return std::nullopt;
  Impl::Loop& loop = *job.loop;
  job.drop_pass();
  if (!loop.committed(job.cursor)) {
    throw UsageError(fmt::format(
        "step {} was skipped. Run `for batch in step` in every step.", job.cursor.step));
  }
  const Cursor at = job.cursor;
  const bool exhausted = at.step >= loop.end_step;
  // Even a call without steps crosses one boundary, where its workers agree on the first state.
  if (!exhausted || at.step == loop.first_step) {
    const ToWorker answer = job.session.arrive(job.boundary_request(loop), job.state);
    if (const auto* proceed = std::get_if<Proceed>(&answer); proceed != nullptr && !exhausted) {
      loop.step = at;
      loop.place = *proceed;
      job.describe_update();
      return Step{at.step, at.epoch, loop.order.after(at).step_in_epoch == 0,
                  derive_seed(job.options.seed, SeedUse::kBeforeBatches, at.step),
                  derive_seed(job.options.seed, SeedUse::kUpdate, at.step)};
    }
  }
  job.session.end_call(job.end_request(), job.state);
  job.close_loop();
  return std::nullopt;
}

void Job::leave_steps() {
  Impl& job = *impl_;
  // Within a pass nothing is whole. The worker's next word will be that it has failed.
  if (!job.loop || (job.pass && !job.pass->committed())) return;
  job.drop_pass();
  Request request = job.end_request();
  request.end_step = UINT64_MAX;  // More epochs would not have changed this end.
  job.close_loop();
  job.session.end_call_later(request, job.state);
}

void Job::stop() {
  if (impl_->looping) impl_->session.link().send(StopCall{});
}

void Job::set_result(std::string result) {
  impl_->result = std::move(result);
}

const std::string& Job::result() const {
  return impl_->result;
}

std::uint64_t Job::after_seed() const {
  return derive_seed(impl_->options.seed, SeedUse::kAfterCall, impl_->cursor.step);
}

std::uint64_t Job::step_index() const {
  return impl_->cursor.step;
}

std::uint64_t Job::epoch() const {
  return impl_->cursor.epoch + (impl_->cursor.step_in_epoch != 0 && !impl_->loop ? 1 : 0);
}

void Job::begin_gradient(std::span<const Parameter> parameters) {
  Impl& job = *impl_;
  if (!job.loop || !job.loop->step) throw UsageError("this step has ended");
  job.drop_pass();
  if (!std::ranges::equal(parameters, job.memory.parameters)) {
    job.memory.layout = GradientLayout(parameters);
    job.memory.parameters.assign(parameters.begin(), parameters.end());
  }
  const Impl::Loop& loop = *job.loop;
  const Cursor& at = loop.step.value();
  job.begin_pass({.purpose = loop.committed(job.cursor) ? Purpose::kRepeat : Purpose::kGradient,
                  .cursor = at,
                  .engines = loop.order.engines_at(at),
                  .samples = loop.order.samples_at(at),
                  .end_step = loop.end_step},
                 &job.memory);
}

void Job::begin_evaluation(const DataOptions& data, bool gather) {
  Impl& job = *impl_;
  check_data(data.samples, data.batch_size);
  const std::uint64_t batches = (data.samples + data.batch_size - 1) / data.batch_size;
  if (batches > kMaxEvaluationBatches) {
    throw UsageError(fmt::format("an evaluation may have {} batches and this has {}. Raise batch_size.",
                                 kMaxEvaluationBatches, batches));
  }
  job.drop_pass();
  if (!job.loop) {
    if (auto skip = job.enter(CallKind::kEvaluate, data, 0, {{"gather", text_of_flag(gather)}})) {
      auto& record = job.skipped_evaluation.emplace(Impl::SkippedEvaluation{std::move(skip->metrics)});
      if (skip->file) {
        record.file = job.session.link().open(*skip->file);
        record.tensors = read_safetensors(record.file->bytes).tensors;
      }
      return;
    }
    job.session.arrive({.cursor = job.cursor}, job.state);
  }
  // The batches are the engines of a single step.
  job.evaluation = {data.samples, data.batch_size, static_cast<std::uint32_t>(batches)};
  job.begin_pass({.purpose = Purpose::kEvaluate,
                  .cursor = job.cursor,
                  .engines = job.evaluation.engines,
                  .samples = data.samples},
                 nullptr);
}

std::optional<MicroBatch> Job::next_batch() {
  Impl& job = *impl_;
  if (!job.pass || job.pass->committed()) return std::nullopt;
  const std::optional<std::uint32_t> engine = job.pass->next_engine();
  if (!engine) {
    job.describe_update();
    job.finish_pass();
    return std::nullopt;
  }
  MicroBatch batch = job.batch_of_pass(*engine);
  job.describe_batch(batch);
  return batch;
}

void Job::submit(const Contribution& contribution) {
  if (!impl_->pass) throw UsageError("there is no micro-batch to submit");
  impl_->pass->submit(contribution);
  impl_->describe_update();
}

std::vector<MicroBatch> Job::upcoming(std::size_t count) const {
  const Impl& job = *impl_;
  std::vector<MicroBatch> batches;
  if (!job.pass) return batches;
  for (const std::uint32_t engine : job.pass->queued(count)) {
    batches.push_back(job.batch_of_pass(engine));
  }
  if (job.pass->evaluates()) return batches;
  const Impl::Loop& loop = job.loop.value();
  Cursor at = loop.step.value();
  for (std::size_t ahead = 0; ahead < count; ++ahead) {
    at = loop.order.after(at);
    if (at.step >= loop.end_step) break;
    const EngineRange share =
        share_of({0, loop.order.engines_at(at)}, loop.place.rank, loop.place.workers);
    for (std::uint32_t engine = share.begin; engine < share.end && batches.size() < count; ++engine) {
      batches.push_back(job.training_batch(at, engine));
    }
  }
  return batches;
}

const Metrics& Job::metrics() const {
  const auto& skipped = impl_->skipped_evaluation;
  return skipped ? skipped->metrics : impl_->committed_pass().commit().metrics;
}

const std::vector<Tensor>& Job::tensors() const {
  const auto& skipped = impl_->skipped_evaluation;
  return skipped ? skipped->tensors : impl_->committed_pass().tensors();
}

GradientForm Job::gradient_form(std::size_t parameter) const {
  return impl_->memory.layout.form(impl_->committed_pass().sums(), parameter);
}

std::vector<std::int64_t> Job::gradient_rows(std::size_t parameter) const {
  return impl_->memory.layout.rows(impl_->committed_pass().sums(), parameter);
}

void Job::read_gradient(std::size_t parameter, void* out) const {
  const Pass& pass = impl_->committed_pass();
  if (pass.evaluates()) throw UsageError("an evaluation has no gradient");
  pass.read_gradient(parameter, out);
}

}  // namespace ripstop
