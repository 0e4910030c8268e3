#include "ripstop/job.h"

#include <algorithm>

#include <fmt/format.h>

#include "plan/seeds.h"
#include "ripstop/errors.h"
#include "worker/job_impl.h"

namespace ripstop {
namespace {

constexpr std::uint32_t kMaxEngines = 1 << 16;
constexpr std::uint64_t kMaxBatchSize = std::uint64_t{1} << 40;

void check_engines(std::uint32_t engines) {
  if (engines == 0 || engines > kMaxEngines) {
    throw UsageError(fmt::format("engines must be from 1 to {}, but is {}.", kMaxEngines, engines));
  }
}

}  // namespace

void check_data(std::uint64_t samples, std::uint64_t batch_size) {
  if (samples == 0) throw UsageError("the data set is empty. Check its path and its filters.");
  if (batch_size == 0 || batch_size > kMaxBatchSize) {
    throw UsageError(fmt::format("batch_size must be from 1 to 2**40, but is {}.", batch_size));
  }
}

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

std::optional<Skip> Job::Impl::enter(CallKind kind, const DataOptions& data, std::uint64_t epochs,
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

Request Job::Impl::end_request() const {
  return {.purpose = Purpose::kEnd,
          .cursor = cursor,
          .end_step = loop.value().end_step,
          .checkpoint_due = true,
          .result = result};
}

Request Job::Impl::boundary_request() const {
  const std::uint64_t every = options.checkpoint_every;
  const bool due = every != 0 ? cursor.step % every == 0 : cursor.step_in_epoch == 0;
  return {.cursor = cursor, .checkpoint_due = due && cursor.step != loop.value().first_step};
}

void Job::Impl::close_loop() {
  loop.reset();
  looping = false;
}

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
    batches.push_back(
        {.samples = {sample}, .load_seed = derive_seed(0, SeedUse::kLoad, 0, sample)});
  }
  return batches;
}

void Job::begin_steps(const StepsOptions& options) {
  Impl& job = *impl_;
  const DataOptions& data = options.data;
  const std::uint32_t engines = job.options.engines;
  const std::uint64_t steps =
      steps_per_epoch(data.samples, data.batch_size, engines, options.drop_last);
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
    throw UsageError(fmt::format("step {} was skipped. Run `for batch in step` in every step.",
                                 job.cursor.step));
  }
  const Cursor at = job.cursor;
  const bool exhausted = at.step >= loop.end_step;
  // Even a call without steps crosses one boundary, where its workers agree on the first state.
  if (!exhausted || at.step == loop.first_step) {
    const ToWorker answer = job.session.arrive(job.boundary_request(), job.state);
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

}  // namespace ripstop
