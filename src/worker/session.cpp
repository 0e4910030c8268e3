#include "worker/session.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/fd.h"
#include "base/hash.h"
#include "checkpoint/safetensors.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

std::vector<Digest> digests_of(const Snapshot& snapshot) {
  std::vector<Digest> digests;
  for (const Tensor& tensor : snapshot.tensors) {
    if (tensor.name.starts_with(kUnauditedPrefix)) continue;
    digests.push_back({tensor.name, fast_hash(tensor.bytes())});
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

ToWorker Session::receive() {
  if (!dismissal_) {
    const auto since = TimeMeter::Clock::now();
    ToWorker message = link_->receive();
    time.add_waiting(since);
    const auto* dismiss = std::get_if<Dismiss>(&message);
    if (dismiss == nullptr) return message;
    dismissal_ = dismiss->outcome;
  }
  if (dismissal_->kind == Outcome::Kind::kFailed) throw JobFailed(dismissal_->message);
  throw Dismissed(dismissal_->message);
}

std::variant<Skip, Admit> Session::enter(CallSpec spec, const std::string& device) {
  settle();
  if (in_call_) {
    throw UsageError(
        "another Job's loop is still running. Let it end before this one begins, and evaluate "
        "within a loop through the Job that runs it.");
  }
  link_->send(Enter{calls_++, std::move(spec), threads.value_or(1), environment, device});
  time = {};
  ToWorker answer = receive();
  if (auto* skip = std::get_if<Skip>(&answer)) {
    led_ = link_->is_leader();
    return std::move(*skip);
  }
  in_call_ = true;
  return std::get<Admit>(answer);
}

ToWorker Session::arrive(const Request& request, State& state) {
  link_->send(Arrive{request, request.purpose == Purpose::kBoundary ? time.lap() : std::nullopt});
  while (true) {
    ToWorker message = receive();
    if (std::holds_alternative<Audit>(message)) {
      link_->send(Audited{digests_of(state.capture())});
    } else if (std::holds_alternative<Capture>(message)) {
      link_->send(Captured{publish(*link_, state.capture())->id});
    } else if (const auto* admit = std::get_if<Admit>(&message)) {
      restore(admit->state.value(), state);
      link_->send(Arrive{request});
    } else {
      return message;
    }
  }
}

void Session::restore(BufferId buffer, State& state) {
  const auto file = link_->open(buffer);
  state.restore(read_safetensors(file->bytes));
}

void Session::end_call(const Request& request, State& state) {
  arrive(request, state);
  in_call_ = false;
  led_ = link_->is_leader();
  activity = {};
}

void Session::end_call_later(const Request& request, State& state) {
  parting_ = {request, publish(*link_, state.capture())};
  link_->send(Progress{.paused = true});
  led_ = link_->is_leader();
}

void Session::settle() {
  if (const std::optional<Parting> parting = std::exchange(parting_, std::nullopt)) {
    FixedState state(read_safetensors(parting->state->bytes));
    arrive(parting->request, state);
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
