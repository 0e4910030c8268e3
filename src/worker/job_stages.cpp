// A Job's passes through a split model.
#include <algorithm>
#include <utility>

#include "ripstop/errors.h"
#include "worker/job_impl.h"

namespace ripstop {
namespace {

Route await_route(Session& session) {
  ToWorker message = session.receive();
  if (auto* route = std::get_if<Route>(&message)) return std::move(*route);
  throw Interruption(std::move(message));
}

}  // namespace

std::optional<Task> Job::Impl::take_task() {
  Pass& current = pass.value();
  if (interruption) throw Interruption(*std::exchange(interruption, std::nullopt));
  if (!std::exchange(routed, true)) {
    // Any other order would keep all activations of an evaluation.
    executor.begin(await_route(session), current.evaluates() ? Schedule::kOneForwardOneBackward
                                                             : options.pipeline.schedule);
  }
  std::optional<StageExecutor::Turn> turn = executor.next();
  if (!turn) {
    if (current.next_engine()) throw UsageError("a backward task has not been submitted");
    finish_pass();
    return std::nullopt;
  }
  if (turn->action.backward) current.begin_engine();
  Task task{turn->action.backward, turn->first, batch_of_pass(turn->action.engine),
            std::move(turn->received)};
  describe_batch(task.batch);
  return task;
}

std::optional<Task> Job::next_task() {
  Impl& job = *impl_;
  if (!job.session.stage()) throw UsageError("only a split model has tasks. Use next_batch.");
  while (job.pass && !job.pass->committed()) {
    job.describe_update();
    try {
      return job.take_task();
    } catch (const Interruption& interruption) {
      job.pass->begin(std::get<Plan>(job.session.start_over(interruption.message)));
      job.routed = false;
    }
  }
  return std::nullopt;
}

void Job::hand_on(const Snapshot& output) {
  try {
    impl_->executor.hand_on(output);
  } catch (Interruption& interruption) {
    impl_->interruption = std::move(interruption.message);
  }
}

std::vector<Snapshot> Job::confer(std::span<const Snapshot> messages) {
  return impl_->confer(messages);
}

std::vector<Snapshot> Job::Impl::confer(std::span<const Snapshot> messages) {
  if (!session.stage() || messages.size() != options.pipeline.stages) {
    throw UsageError("to confer takes a split model, and a message for each of its stages");
  }
  std::ignore = committed_pass();
  ToWorker answer = session.arrive({.purpose = Purpose::kConfer, .cursor = cursor}, *this);
  while (true) {
    try {
      answers = executor.confer(std::get<Route>(answer), messages);
      ToWorker verdict = session.receive();
      while (std::holds_alternative<Post>(verdict)) verdict = session.receive();
      if (std::holds_alternative<Commit>(verdict)) break;
      throw Interruption(std::move(verdict));
    } catch (const Interruption& interruption) {
      answer = session.start_over(interruption.message);
    }
  }
  std::vector<Snapshot> theirs;
  theirs.reserve(answers.size());
  for (const Received& received : answers) theirs.push_back(received.message);
  theirs[*session.stage()] = messages[*session.stage()];
  return theirs;
}

std::vector<Square> Job::Impl::gather_squares(const std::vector<Square>& own) {
  const auto size = static_cast<std::int64_t>(std::span(own).size_bytes());
  const Snapshot message{{{"squares", DType::kUInt8, {size}, own.data()}}, {}};
  std::vector<Square> all;
  for (const Snapshot& theirs : confer(std::vector(options.pipeline.stages, message))) {
    const auto bytes = theirs.tensors.at(0).bytes();
    const std::size_t count = bytes.size() / sizeof(Square);
    all.resize(all.size() + count);
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(all).last(count)).begin());
  }
  std::ranges::sort(all, {}, &Square::place);
  return all;
}

}  // namespace ripstop
