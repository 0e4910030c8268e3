// A Job's passes over micro-batches: gradients and evaluations.
#include <algorithm>
#include <functional>

#include <fmt/format.h>

#include "base/resources.h"
#include "checkpoint/safetensors.h"
#include "plan/seeds.h"
#include "ripstop/errors.h"
#include "worker/job_impl.h"

namespace ripstop {
namespace {

constexpr std::uint64_t kMaxEvaluationBatches = 1 << 19;

}  // namespace

void Job::Impl::drop_pass() {
  if (session.voided()) throw StepVoided();
  if (pass && !pass->committed()) {
    throw UsageError(
        "the inner loop was left early, or is still running. Let `for batch in step` run to its "
        "end; job.stop() ends training.");
  }
  pass.reset();
  skipped_evaluation.reset();
}

void Job::Impl::begin_pass(const Request& request, GradientMemory* gradient_memory,
                           std::optional<BufferId> offer) {
  purpose = request.purpose;
  routed = false;
  pass.emplace(session, std::get<Plan>(session.arrive(request, *this, offer)), gradient_memory);
}

MicroBatch Job::Impl::batch_of_pass(std::uint32_t engine) const {
  if (purpose != Purpose::kEvaluate) return feed->batch(loop.value().step.value(), engine);
  MicroBatch batch{
      .engine = engine,
      .load_seed = derive_seed(options.seed, SeedUse::kEvaluateLoad, cursor.step, engine),
      .compute_seed = derive_seed(options.seed, SeedUse::kEvaluateCompute, cursor.step, engine)};
  if (evaluates_stream) {
    batch.shard = {engine, evaluation.engines, {}};
  } else {
    batch.samples = evaluation.batch({}, engine);
  }
  return batch;
}

void Job::Impl::describe_batch(const MicroBatch& batch) {
  const bool evaluates = purpose == Purpose::kEvaluate;
  std::string part = batch.shard
                         ? fmt::format("shard {}", batch.shard->shard)
                         : fmt::format("{} {}", evaluates ? "batch" : "engine", batch.engine);
  if (const auto stage = session.stage()) part += fmt::format(", stage {}", *stage);
  session.activity = {
      .place = evaluates ? fmt::format("in the evaluation at step {} ({})", cursor.step, part)
                         : fmt::format("in step {} ({})", loop.value().step.value().step, part),
      .engine = batch.engine,
      .samples = batch.samples,
      .first_gradient = purpose == Purpose::kGradient && !session.stage(),
      .complete = [feed = feed, at = cursor](Snapshot& good) { feed->add_to(good, at); }};
}

void Job::Impl::describe_update() {
  session.activity = {};
  if (loop && loop->step) {
    session.activity.place = fmt::format("in step {}, outside the inner loop", loop->step->step);
  }
}

void Job::Impl::finish_pass() {
  if (purpose == Purpose::kGradient) {
    cursor = feed->commit(cursor, pass.value().commit().shards);
    offers = pass->offers().size();
  }
  if (purpose == Purpose::kEvaluate && !loop) {
    const std::vector<Tensor>& gathered = pass.value().tensors();
    FixedState record({gathered, {}});
    session.end_call(
        {.purpose = Purpose::kEnd, .cursor = cursor, .checkpoint_due = !gathered.empty()}, record);
  }
}

void Job::Impl::skip_evaluation(Skip skip) {
  SkippedEvaluation& record =
      skipped_evaluation.emplace(SkippedEvaluation{std::move(skip.metrics)});
  if (!skip.file) return;
  record.file = session.link().open(*skip.file);
  record.tensors = read_safetensors(record.file->bytes).tensors;
}

const Pass& Job::Impl::committed_pass() const {
  if (!pass || !pass->committed()) throw UsageError("no pass has been committed");
  return *pass;
}

void Job::begin_gradient(std::span<const Parameter> parameters, const GradientOptions& options) {
  Impl& job = *impl_;
  if (!job.loop || !job.loop->step) throw UsageError("this step has ended");
  job.drop_pass();
  if (!std::ranges::equal(parameters, job.memory.parameters)) {
    job.memory.layout = GradientLayout(parameters);
    job.memory.sums.retire();
    job.memory.parameters.assign(parameters.begin(), parameters.end());
  }
  job.memory.device_sums = options.sums;
  const Impl::Loop& loop = *job.loop;
  const Cursor& at = loop.step.value();
  job.begin_pass({.purpose = loop.committed(job.cursor) ? Purpose::kRepeat : Purpose::kGradient,
                  .cursor = at,
                  .engines = job.feed->engines_at(at),
                  .samples = job.feed->samples_at(at),
                  .end_step = job.feed->end_step(),
                  .draw = job.feed->draw_digest(at),
                  .layout = job.memory.layout.digest(),
                  .on_device = options.sums != nullptr,
                  .fused = options.fused},
                 &job.memory, job.fused.offer(parameters, options.fused));
}

void Job::begin_evaluation(const DataOptions& data, bool gather) {
  Impl& job = *impl_;
  check_data(data);
  const std::uint64_t batches =
      data.streamed ? job.options.engines : (data.samples + data.batch_size - 1) / data.batch_size;
  if (batches > kMaxEvaluationBatches) {
    throw UsageError(
        fmt::format("an evaluation may have {} batches and this has {}. Raise batch_size.",
                    kMaxEvaluationBatches, batches));
  }
  // A joiner goes straight to a boundary, and would meet the others there with an evaluation.
  if (job.loop && !job.loop->step) throw UsageError("a loop cannot evaluate before its first step");
  if (data.streamed && job.session.stage()) {
    throw UsageError(
        "a split model cannot evaluate a stream within a loop. Use an indexed data set.");
  }
  job.drop_pass();
  if (!job.loop) {
    const CallSpec spec{.kind = CallKind::kEvaluate,
                        .settings = {{"gather", gather ? "True" : "False"}},
                        .fingerprint = data.fingerprint};
    if (auto skip = job.enter(spec, data)) {
      job.skip_evaluation(std::move(*skip));
      return;
    }
    ToWorker answer = job.session.arrive({.cursor = job.cursor}, job);
    while (std::holds_alternative<Admit>(answer)) {
      answer = job.session.arrive({.cursor = job.cursor}, job);
    }
    if (auto* skip = std::get_if<Skip>(&answer)) {
      job.skip_evaluation(std::move(*skip));
      return;
    }
  }
  // The batches are the engines of a single step.
  job.evaluation = {data.samples, data.batch_size, static_cast<std::uint32_t>(batches)};
  job.evaluates_stream = data.streamed;
  job.begin_pass({.purpose = Purpose::kEvaluate,
                  .cursor = job.cursor,
                  .engines = job.evaluation.engines,
                  .samples = data.samples},
                 nullptr);
}

std::optional<MicroBatch> Job::next_batch() {
  Impl& job = *impl_;
  if (!job.pass || job.pass->committed()) return std::nullopt;
  if (job.session.stage()) throw UsageError("a split model has tasks. Use next_task.");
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
  impl_->session.time.add_loading(contribution.loading_s);
  impl_->describe_update();
}

bool Job::has_spare_core() const {
  const std::size_t in_job = impl_->loop ? impl_->loop->place.workers : 1;
  const std::size_t workers = impl_->offers != 0 ? impl_->offers : in_job;
  return usable_cores() >= workers * (impl_->session.threads.value_or(1) + 1);
}

void Job::submit_early(double weight, std::size_t parameter, const Gradient& gradient) {
  if (!impl_->pass) throw UsageError("there is no micro-batch to submit");
  impl_->pass->submit_early(weight, parameter, gradient);
}

void Job::withdraw() {
  if (!impl_->pass) throw UsageError("there is no micro-batch to withdraw");
  impl_->pass->restart_subtree();
}

std::vector<MicroBatch> Job::upcoming(std::size_t count) const {
  const Impl& job = *impl_;
  std::vector<MicroBatch> batches;
  if (!job.pass) return batches;
  for (const std::uint32_t engine :
       job.session.stage() ? job.executor.queued(count) : job.pass->queued(count)) {
    batches.push_back(job.batch_of_pass(engine));
  }
  const Feed& feed = *job.feed;
  if (job.pass->evaluates() || feed.streamed()) return batches;
  const Impl::Loop& loop = job.loop.value();
  Cursor at = loop.step.value();
  for (std::size_t ahead = 0; ahead < count; ++ahead) {
    at = feed.after(at);
    if (at.step_in_epoch == 0 || feed.exhausted_at(at)) break;
    if (feed.engines_at(at) != feed.engines_at(loop.step.value())) break;
    const EngineRange share = job.pass->share();
    for (std::uint32_t engine = share.begin; engine < share.end && batches.size() < count;
         ++engine) {
      batches.push_back(feed.batch(at, engine));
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

double Job::gradient_weight() const {
  return impl_->committed_pass().commit().weight;
}

GradientForm Job::gradient_form(std::size_t parameter) const {
  return impl_->memory.layout.form(impl_->committed_pass().sums(), parameter);
}

std::vector<std::int64_t> Job::gradient_rows(std::size_t parameter) const {
  return impl_->memory.layout.rows(impl_->committed_pass().sums(), parameter);
}

void Job::read_gradient(std::size_t parameter, void* out) const {
  const Pass& pass = impl_->committed_pass();
  if (pass.sums().empty()) throw UsageError("this pass has no gradient in the Job's memory");
  pass.read_gradient(parameter, out);
}

bool Job::update_is_shared() const {
  return impl_->fused.shared_among(impl_->committed_pass().offers());
}

UpdateOutcome Job::update(std::span<const ParameterUpdate> updates, const UpdateOptions& options) {
  const Pass& pass = impl_->committed_pass();
  if (pass.sums().empty()) throw UsageError("this pass has no gradient in the Job's memory");
  CommittedSums gradient{impl_->memory.layout, pass.sums(), pass.commit().weight};
  if (impl_->session.stage()) gradient.gather = std::bind_front(&Impl::gather_squares, impl_.get());
  return impl_->fused.run(gradient, pass.offers(), updates, options);
}

const float* Job::moment(std::size_t parameter, std::size_t index) {
  return impl_->fused.moment(parameter, index);
}

void Job::log_update_path(const std::string& hindrance) {
  impl_->session.link().send(UpdatePath{hindrance});
}

}  // namespace ripstop
