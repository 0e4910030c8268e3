#include "worker/session.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/fd.h"
#include "base/hash.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/state_file.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

std::vector<Digest> digests_of(const Snapshot& snapshot, const State& state) {
  std::vector<Digest> digests;
  for (const Tensor& tensor : snapshot.tensors) {
    if (tensor.name.starts_with(kUnauditedPrefix)) continue;
    Digest& digest = digests.emplace_back(Digest{tensor.name});
    if (!state.is_common(tensor)) digest.hash = fast_hash(tensor.bytes());
  }
  for (const Field& field : snapshot.fields) {
    if (field.name.starts_with(kUnauditedPrefix)) continue;
    digests.push_back({field.name, fast_hash(bytes_of(field.value))});
  }
  return digests;
}

std::string describe(const Session::Activity& activity) {
  if (activity.samples.empty()) return activity.place;
  return fmt::format("{} on samples [{}]", activity.place, fmt::join(activity.samples, ", "));
}

}  // namespace

std::shared_ptr<const Buffer> publish(Link& link, const Snapshot& snapshot) {
  const SafetensorsWriter writer(snapshot);
  auto buffer = link.allocate(writer.size_bytes());
  writer.write(buffer->bytes);
  return buffer;
}

void FixedState::restore(const Snapshot& /*snapshot*/) {
  throw Error("the coordinator sent a state at the end of a call");
}

Session::Session(std::unique_ptr<Link> link)
    : link_(std::move(link)), led_(link_->welcome().leader) {
  if (link_->welcome().threads != 0) threads = link_->welcome().threads;
}

ToWorker Session::accept(ToWorker message) {
  if (const auto* dismiss = std::get_if<Dismiss>(&message)) {
    dismissal_ = dismiss->outcome;
    if (dismissal_->kind == Outcome::Kind::kFailed) throw JobFailed(dismissal_->message);
    throw Dismissed(dismissal_->message);
  }
  if (const auto* commit = std::get_if<Commit>(&message)) {
    standing_.metrics = commit->metrics;
    if (commit->halting) halting_ = true;
  }
  return message;
}

ToWorker Session::receive() {
  if (dismissal_) return accept(Dismiss{*dismissal_});
  if (solo_) {
    SumRound& round = solo_->round.value();
    round.deliver(round.advance().value());
    return accept(std::get<Send>(solo_->effects.back()).message);
  }
  const auto since = TimeMeter::Clock::now();
  ToWorker message = link_->receive();
  while (std::holds_alternative<Baton>(message)) message = link_->receive();  // Of a void pass.
  time.add_waiting(since);
  return accept(std::move(message));
}

std::optional<ToWorker> Session::poll() {
  std::optional<ToWorker> message = solo_ ? std::nullopt : link_->poll();
  return message ? std::optional(accept(std::move(*message))) : std::nullopt;
}

void Session::report(const Computed& computed) {
  if (solo_) {
    solo_->round.value().receive(link_->welcome().worker, computed);
  } else {
    link_->send(computed);
  }
}

void Session::report_waiting(bool waiting) {
  if (link_->welcome().wants_progress) link_->send(Progress{waiting});
}

void Session::ask_to_halt() {
  halting_ = true;
  link_->send(StopCall{});
}

void Session::answer(const Recall& recall) {
  ++recalls_;
  led_ = false;
  standing_.ticket = recall.ticket;
  standing_.halting = halting_;
  standing_.device = entry_.device;
  standing_.stages = entry_.stages;
  link_->send(standing_);
}

std::variant<Skip, Admit> Session::enter(CallSpec spec, const std::string& device,
                                         const PipelineOptions& pipeline) {
  settle();
  if (in_call_) {
    throw UsageError(
        "another Job's loop is still running. Let it end before this one begins, and evaluate "
        "within a loop through the Job that runs it.");
  }
  entry_ = {calls_++, std::move(spec),   threads.value_or(1), environment,
            device,   Reached::kNothing, pipeline.stages};
  splitter_ = pipeline.stages > 1 ? pipeline.splitter : nullptr;
  ToWorker answer = enter_again();
  if (auto* skip = std::get_if<Skip>(&answer)) return std::move(*skip);
  return std::get<Admit>(answer);
}

std::optional<std::uint32_t> Session::stage() const {
  return standing_.assignment ? std::optional(standing_.assignment->stage) : std::nullopt;
}

void Session::assign(const std::optional<Assignment>& assignment) {
  if (assignment || standing_.assignment) splitter_->assign(assignment);
  standing_.assignment = assignment;
}

void Session::admit(const Admit& admission, State& state) {
  assign(admission.assignment);
  if (admission.state.empty()) return;
  if (splitter_ != nullptr) note_progress();
  restore(admission.state, state);
}

ToWorker Session::enter_again() {
  assign(std::nullopt);
  voided_ = false;
  standing_ = {.at = {.call = entry_.call}};
  halting_ = false;
  link_->send(entry_);
  ToWorker message = receive();
  while (const auto* recall = std::get_if<Recall>(&message)) {
    answer(*recall);
    link_->send(entry_);
    message = receive();
  }
  time = {};
  in_call_ = std::holds_alternative<Admit>(message);
  if (!in_call_) led_ = link_->is_leader();
  // Hosts with other numbers of cores may have decided differently.
  threads = in_call_ ? std::get<Admit>(message).threads : std::get<Skip>(message).threads;
  return message;
}

ToWorker Session::arrive(const Request& request, State& state, std::optional<BufferId> offer) {
  if (voided_) throw StepVoided();
  const bool boundary = request.purpose == Purpose::kBoundary;
  offer_ = offer;
  standing_.request = request;
  if (boundary) standing_.at.boundary = request.cursor.step;
  standing_.at.barriers = boundary ? 0 : standing_.at.barriers + 1;
  if (solo_) return go_on_alone();
  link_->send(Arrive{request, boundary ? time.lap() : std::nullopt, offer});
  return wait_at_barrier(state);
}

ToWorker Session::wait_at_barrier(State& state) {
  std::optional<Snapshot> snapshot;    // An audit and a checkpoint need only one.
  std::shared_ptr<const Buffer> copy;  // A stage may get it back, among the first state's parts.
  const auto captured = [&]() -> const Snapshot& {
    if (!snapshot) state_bytes_ = SafetensorsWriter(snapshot.emplace(state.capture())).size_bytes();
    return *snapshot;
  };
  while (true) {
    ToWorker message = receive();
    if (std::holds_alternative<Audit>(message)) {
      link_->send(Audited{digests_of(captured(), state)});
    } else if (const auto* capture = std::get_if<Capture>(&message)) {
      copy = publish(*link_, captured());
      link_->send(Captured{copy->id, capture->for_own_host});
      if (!stage()) link_->discard(std::exchange(copy, nullptr));
    } else if (std::holds_alternative<Divide>(message)) {
      link_->send(Divided{splitter_->survey()});
    } else if (const auto* admission = std::get_if<Admit>(&message)) {
      snapshot.reset();
      admit(*admission, state);
      link_->send(Arrive{standing_.request.value()});
    } else if (const auto* recall = std::get_if<Recall>(&message)) {
      answer(*recall);
    } else if (!std::holds_alternative<Post>(message)) {
      if (copy) link_->discard(std::move(copy));
      return std::holds_alternative<Detach>(message) ? go_on_alone() : message;
    }
  }
}

void Session::expect_checkpoint() {
  if (link_->is_leader()) link_->prepare(state_bytes_);
}

ToWorker Session::start_over(const ToWorker& order) {
  if (const auto* recall = std::get_if<Recall>(&order)) {
    answer(*recall);
  } else {
    link_->send(Arrive{standing_.request.value(), {}, offer_});
  }
  FixedState never_asked_for({});
  return wait_at_barrier(never_asked_for);
}

ToWorker Session::go_on_alone() {
  if (splitter_ != nullptr) {
    ++recalls_;
    voided_ = true;
    throw StepVoided();
  }
  const Request& request = standing_.request.value();
  if (request.purpose == Purpose::kBoundary || request.purpose == Purpose::kEnd) {
    solo_.reset();
    entry_.reached = request.purpose == Purpose::kEnd ? Reached::kEnd : Reached::kBoundary;
    return enter_again();
  }
  Solo& solo = solo_.emplace(Solo{});
  solo.round.emplace(request, std::vector<Member>{{link_->welcome().worker}},
                     std::span(&request.engines, 1), solo.tickets, solo.effects);
  return std::get<Send>(solo.effects.back()).message;
}

void Session::restore(std::span<const BufferId> parts, State& state) {
  const bool keeps = splitter_ != nullptr && !stage();
  std::vector<std::shared_ptr<const Buffer>> files;
  std::vector<Snapshot> snapshots;
  for (const BufferId part : parts) {
    files.push_back(keeps ? link_->open_copy(part) : link_->open(part));
    snapshots.push_back(read_safetensors(files.back()->bytes));
  }
  Snapshot whole = join_parts(snapshots);
  if (keeps) whole.memory = std::make_shared<decltype(files)>(files);
  state.restore(whole);
}

std::optional<Skip> Session::end_call(const Request& request, State& state) {
  ToWorker answer = arrive(request, state);
  assign(std::nullopt);
  in_call_ = false;
  led_ = link_->is_leader();
  activity = {};
  auto* skip = std::get_if<Skip>(&answer);
  return skip != nullptr ? std::optional(std::move(*skip)) : std::nullopt;
}

void Session::end_call_later(const Request& request, State& state) {
  // Only the end of the call, as all workers reach it, makes the state whole again.
  left_split_ = splitter_ != nullptr;
  if (left_split_) return;
  parting_ = {request, publish(*link_, state.capture())};
  link_->send(Progress{.paused = true});
  led_ = link_->is_leader();
}

void Session::settle() {
  if (left_split_) {
    throw UsageError(
        "the loop of a split model was left early, so this worker has only its own stage. End "
        "training with stop(), and let exceptions end the script.");
  }
  if (const std::optional<Parting> parting = std::exchange(parting_, std::nullopt)) {
    FixedState state(read_safetensors(parting->state->bytes));
    const std::uint32_t recalls = recalls_;
    arrive(parting->request, state);
    led_ &= recalls == recalls_;  // The script has gone on long since, whatever it is told now.
    in_call_ = false;
    activity = {};
  }
}

void Session::finish() {
  settle();
  if (in_call_) {
    fail({Fault::Kind::kExit, "the script ended in the middle of a step", {}}, nullptr);
  } else {
    link_->send(Finished{led_});
  }
}

void Session::fail(const Fault& fault, const Snapshot* last_good) {
  Failed failed{fault, activity.engine, describe(activity), {}};
  std::shared_ptr<const Buffer> state;
  if (last_good != nullptr && activity.first_gradient) {
    Snapshot whole = *last_good;
    activity.complete(whole);
    state = publish(*link_, whole);
    failed.last_good = state->id;
  }
  link_->send(failed);
}

}  // namespace ripstop
