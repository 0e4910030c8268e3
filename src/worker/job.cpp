#include "ripstop/job.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/overloaded.h"
#include "plan/seeds.h"
#include "ripstop/errors.h"
#include "worker/job_impl.h"

namespace ripstop {

Snapshot Job::Impl::capture() {
  Snapshot snapshot = state.capture();
  feed->add_to(snapshot, cursor);
  return snapshot;
}

void Job::Impl::restore(const Snapshot& snapshot) {
  Snapshot theirs = snapshot;
  feed->take_from(theirs);
  state.restore(theirs);
}

std::optional<Skip> Job::Impl::enter(CallSpec spec, const DataOptions& data) {
  if (!number) number = session.next_job_number();
  spec.job = *number;
  spec.settings.push_back({"seed", fmt::to_string(options.seed)});
  spec.settings.push_back({"batch_size", fmt::to_string(data.batch_size)});
  spec.settings.push_back({"samples", fmt::to_string(data.samples)});
  spec.settings.push_back({"exact", options.exact ? "True" : "False"});
  const PipelineOptions pipeline =
      spec.kind == CallKind::kSteps ? options.pipeline : PipelineOptions{};
  auto answer = session.enter(std::move(spec), options.device, pipeline);
  if (auto* skip = std::get_if<Skip>(&answer)) return std::move(*skip);
  admit(std::get<Admit>(answer));
  return std::nullopt;
}

void Job::Impl::admit(const Admit& admission) {
  session.admit(admission, *this);
  if (!admission.state.empty()) cursor = admission.cursor;
}

void Job::Impl::skip_loop(const Skip& skip) {
  if (skip.file) session.restore(std::span(&*skip.file, 1), *this);
  cursor = skip.cursor;
  result = skip.result;
}

Request Job::Impl::end_request() const {
  return {.purpose = Purpose::kEnd,
          .cursor = cursor,
          .exhausted = feed->exhausted_at(cursor),
          .checkpoint_due = true,
          .result = result};
}

bool Job::Impl::checkpoint_due(std::uint64_t step, bool begins_epoch) const {
  return options.checkpoint_every != 0 ? step % options.checkpoint_every == 0 : begins_epoch;
}

Request Job::Impl::boundary_request() const {
  const bool due = checkpoint_due(cursor.step, cursor.step_in_epoch == 0);
  return {.cursor = cursor, .checkpoint_due = due && cursor.step != loop.value().first_step};
}

void Job::Impl::close_loop() {
  feed->close(cursor);
  loop.reset();
  looping = false;
}

Job::Job(Worker& worker, State& state, const JobOptions& options)
    : impl_(std::make_unique<Impl>(*worker.session_, state, options)) {
  check_engines(options.engines);
  const PipelineOptions& pipeline = options.pipeline;
  if (pipeline.stages == 0 || (pipeline.stages > 1 && pipeline.splitter == nullptr)) {
    throw UsageError("a Job needs at least one stage, and for several a Splitter");
  }
  worker.threads_for(options.engines);
}

Job::~Job() = default;

std::vector<MicroBatch> Job::fingerprint_batches(std::uint64_t samples) {
  constexpr std::uint64_t kCount = 5;
  std::vector<MicroBatch> batches;
  for (std::uint64_t i = 0; i < std::min(kCount, samples); ++i) {
    const std::uint64_t sample = samples <= kCount ? i : i * (samples - 1) / (kCount - 1);
    batches.push_back(
        {.samples = {sample}, .load_seed = derive_seed(0, SeedUse::kLoad, 0, sample)});
  }
  return batches;
}

void Job::begin_steps(const StepsOptions& options) {
  Impl& job = *impl_;
  if (job.loop) throw UsageError("this Job's previous loop is still running");
  job.drop_pass();
  // After a call that ended within an epoch, the next one begins a new epoch.
  if (job.cursor.step_in_epoch != 0 && !options.continues_stream) {
    job.cursor = {job.cursor.step, job.cursor.epoch + 1, 0};
  }
  const std::uint64_t first_step = job.cursor.step;
  Feed& feed = *job.feed;
  feed.open(options, job.cursor);

  const auto skip = job.enter({.kind = CallKind::kSteps,
                               .epochs = options.epochs,
                               .settings = feed.settings(),
                               .fingerprint = feed.fingerprint(),
                               .max_steps = options.max_steps},
                              options.data);
  if (skip) {
    job.skip_loop(*skip);
    feed.close(job.cursor);
    return;
  }
  job.result.clear();
  job.loop = {.first_step = first_step};
  job.looping = true;
}

void Job::Impl::catch_up(const ToWorker& answer) {
  if (const auto* admission = std::get_if<Admit>(&answer)) {
    admit(*admission);
    loop.value().step.reset();
    return;
  }
  skip_loop(std::get<Skip>(answer));
  session.activity = {};
  close_loop();
}

bool Job::Impl::cross_boundary() {
  if (session.voided()) {
    pass.reset();
    interruption.reset();
    memory.subtree.clear();
    session.activity = {};
    catch_up(session.enter_again());
    return false;
  }
  drop_pass();
  Loop& open = loop.value();
  if (!open.committed(cursor)) {
    throw UsageError(
        fmt::format("step {} was skipped. Run `for batch in step` in every step.", cursor.step));
  }
  const Cursor at = cursor;
  const bool exhausted = feed->exhausted_at(at);
  // Even a call without steps crosses one boundary, where its workers agree on the first state and
  // are given their stages.
  const bool lacks_stage = options.pipeline.stages > 1 && !session.stage();
  if (!exhausted || at.step == open.first_step || lacks_stage) {
    const ToWorker answer = session.arrive(boundary_request(), *this);
    if (const auto* proceed = std::get_if<Proceed>(&answer); proceed != nullptr && !exhausted) {
      open.step = at;
      open.place = *proceed;
      session.note_progress();
      describe_update();
      feed->prepare(at);
      feed->forget_draws_before(proceed->saved_epoch);
      return true;
    }
    if (is_any<Admit, Skip>(answer)) {
      catch_up(answer);
      return false;
    }
  }
  if (const auto skip = session.end_call(end_request(), *this)) skip_loop(*skip);
  close_loop();
  return false;
}

std::optional<Step> Job::next_step() {
  Impl& job = *impl_;
  for (bool begun = false; !begun;) {
    if (!job.loop) return std::nullopt;
    try {
      begun = job.cross_boundary();
    } catch (const StepVoided&) {
      continue;
    }
  }
  const Step next = step();
  if (job.checkpoint_due(next.index + 1, next.ends_epoch)) job.session.expect_checkpoint();
  return next;
}

Step Job::step() const {
  const Impl& job = *impl_;
  if (!job.loop || !job.loop->step) throw UsageError("no step is in progress");
  const Cursor& at = *job.loop->step;
  Cursor next = job.cursor;
  if (!job.loop->committed(next)) {
    next = job.feed->streamed() ? Cursor{at.step + 1, at.epoch, 1} : job.feed->after(at);
  }
  return {at.step,
          at.epoch,
          job.loop->place.workers,
          job.loop->place.on_devices,
          at.step_in_epoch == 0,
          next.step_in_epoch == 0,
          job.feed->exhausted_at(next),
          derive_seed(job.options.seed, SeedUse::kBeforeBatches, at.step),
          derive_seed(job.options.seed, SeedUse::kUpdate, at.step)};
}

void Job::leave_steps() {
  Impl& job = *impl_;
  // Within a pass nothing is whole. The worker's next word will be that it has failed.
  if (!job.loop || (job.pass && !job.pass->committed()) || job.session.voided()) return;
  job.drop_pass();
  Request request = job.end_request();
  request.exhausted = false;  // Higher limits would not have changed this end.
  job.close_loop();
  job.session.end_call_later(request, job);
}

void Job::stop() {
  if (impl_->looping) impl_->session.ask_to_halt();
}

void Job::set_result(std::string result) {
  impl_->result = std::move(result);
}

const std::string& Job::result() const {
  return impl_->result;
}

std::uint64_t seed_after(std::uint64_t job_seed, std::uint64_t step) {
  return derive_seed(job_seed, SeedUse::kAfterCall, step);
}

std::uint64_t Job::after_seed() const {
  return seed_after(impl_->options.seed, impl_->cursor.step);
}

std::uint64_t Job::step_index() const {
  return impl_->cursor.step;
}

Place Job::place() const {
  const Cursor& at = impl_->cursor;
  return {at.step, at.epoch, at.step_in_epoch, impl_->feed->shards()};
}

void Job::log_evaluation(const Metrics& metrics) {
  Link& link = impl_->session.link();
  if (link.is_leader() && !impl_->skipped_evaluation) link.send(Evaluated{impl_->cursor, metrics});
}

}  // namespace ripstop
