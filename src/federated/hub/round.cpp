#include "federated/hub/round.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "federated/secure/masking.h"
#include "federated/update_check.h"
#include "net/identity.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::uint64_t kMostSamples = std::uint64_t{1} << 40;
constexpr std::size_t kMostNodes = 4096;
/// At a secure sum, within one round.
constexpr int kMostAttempts = 4;

Millis millis_of(const json::value& seconds) {
  const double value = number_of(seconds);
  if (!(value > 0 && value <= 1e9)) throw FormatError("a time is out of range");
  return Millis(std::llround(std::ceil(value * 1000)));
}

double in_seconds(Millis time) {
  return static_cast<double>(time.count()) / 1000;
}

/// Throws FormatError.
json::object reply_in(const Message& result, bool needs_samples) {
  json::object reply = object_of(result.at("reply"));
  if (!is_modest(reply, kMostReplyBytes)) throw FormatError("it is too large");
  if (const json::value* error = reply.if_contains("error")) return {{"error", string_of(*error)}};
  if (!needs_samples && !reply.contains("samples")) return reply;
  const std::uint64_t samples = count_of(member(reply, "samples"));
  if (samples == 0 || samples > kMostSamples) throw FormatError("its samples are out of range");
  return reply;
}

void check_summable(const RoundRequest& request) {
  const std::optional<Method>& method = request.method;
  if (!request.trains || !method || method->centre != Method::Centre::kWeightedMean ||
      method->controlled_nodes > 0) {
    throw FormatError("its aggregator needs single updates, which secure aggregation hides");
  }
  if (request.nodes.size() > kMostSecureNodes) {
    throw FormatError(fmt::format("secure aggregation takes up to {} nodes", kMostSecureNodes));
  }
}

}  // namespace

RoundRequest RoundRequest::from(const Message& message) {
  RoundRequest request{.ticket = message.text("ticket"),
                       .work = object_of(message.at("work")),
                       .trains = bool_of(message.at("trains")),
                       .least = count_of(message.at("least")),
                       .patience = millis_of(message.at("patience_s"))};
  for (const auto& node : object_of(message.at("nodes"))) {
    if (!is_name(node.key())) throw FormatError("a node's name is malformed");
    request.nodes[node.key()] = object_of(node.value());
  }
  for (const auto& part : object_of(message.at("parts"))) {
    request.parts[part.key()] = count_of(part.value());
  }
  if (const json::value& time = message.at("deadline_s"); !time.is_null()) {
    request.deadline = millis_of(time);
  }
  if (const json::value& method = message.at("method"); !method.is_null()) {
    request.method = Method::from(method);
  }
  if (request.least == 0 || request.least > request.nodes.size() ||
      request.nodes.size() > kMostNodes) {
    throw FormatError(fmt::format("a round needs {} of {} nodes, and can have 1 to {}",
                                  request.least, request.nodes.size(), kMostNodes));
  }
  if (!request.parts.contains(kModelPart)) throw FormatError("a round has no model");
  if (const json::value* least = message.head.if_contains("least_summed")) {
    // By default, more than two thirds of those that must train.
    request.least_summed = least->is_null() ? (2 * request.least / 3) + 1 : count_of(*least);
    check_summable(request);
  }
  return request;
}

Round::Round(Floor& floor, std::uint64_t serial, std::string experiment, Member researcher,
             RoundRequest request, Files parts)
    : floor_(floor),
      serial_(serial),
      experiment_(std::move(experiment)),
      researcher_(std::move(researcher)),
      request_(std::move(request)),
      parts_(std::move(parts)),
      begun_(floor.now),
      asked_(floor.now) {
  for (const auto& [node, own] : request_.nodes) {
    seats_[node];
    send_task(node, false);
  }
  advance();
}

bool Round::awaits(const std::string& node) const {
  const auto seat = seats_.find(node);
  return collecting_ && seat != seats_.end() && seat->second.state == State::kAwaited;
}

bool Round::waits_for(const std::string& node) const {
  return awaits(node) || (sum_ && sum_->awaited().contains(node));
}

std::uint64_t Round::allowance(const std::string& node) const {
  if (!waits_for(node) || !request_.trains) return 0;
  if (!request_.least_summed) return most_update_bytes(*parts_.at(kModelPart));
  return sum_ && sum_->phase() == Phase::kMasked ? most_upload_bytes(*parts_.at(kModelPart)) : 0;
}

json::object Round::head_of(std::string_view type) const {
  return {{"type", type}, {"experiment", experiment_}, {"ticket", request_.ticket}};
}

void Round::greet(const std::string& node, bool holds) {
  if (!collecting_) {
    if (holds) floor_.send(floor_.presence(node).connection, head_of("release"));
  } else if (awaits(node)) {
    send_task(node, holds);
  } else if (request_.least_summed && seats_.contains(node) &&
             seats_.at(node).state == State::kCounted) {
    if (!holds) return take_restart(node);
    send_task(node, true);  // Or it would drop its update in time, as one that nobody wants.
    ask(node);
  }
}

void Round::send_task(const std::string& node, bool holds) {
  json::object head = head_of("task");
  Files files;
  const auto attach = [&](const std::string& name, const std::string& part) {
    if (!holds && parts_.contains(part)) files[name] = parts_.at(part);
  };
  attach(kModelPart, kModelPart);
  attach(kControlPart, kControlPart);
  attach("own_control", control_part_of(node));
  head["researcher"] = researcher_.name;
  head["local"] = researcher_.local;
  head["trains"] = request_.trains;
  head["work"] = request_.work;
  head["own"] = request_.nodes.at(node);
  if (request_.least_summed) head["secure_nodes"] = request_.nodes.size();
  floor_.send(floor_.presence(node).connection, std::move(head), std::move(files));
}

void Round::ask(const std::string& node) {
  if (!sum_ || !sum_->awaited().contains(node)) return;
  json::object head = sum_->request_for(node);
  for (const auto& item : head_of("secure")) head.insert(item);
  floor_.send(floor_.presence(node).connection, std::move(head));
}

/// Beginning again keeps the result what it would have been without the restart.
void Round::take_restart(const std::string& node) {
  if (sum_) {
    const bool is_needless = sum_->counts(node) && sum_->can_spare(node);
    if (is_needless || attempts_ == kMostAttempts) {
      return leave_out(node, "it has restarted too often");
    }
    // Shares may be out. The difference from a sum of fewer nodes would show the others' updates.
    if (sum_->phase() == Phase::kReveal) request_.least_summed = count(State::kCounted);
    sum_.reset();
    asked_ = floor_.now;
  }
  seats_.at(node) = {};
  send_task(node, false);
}

void Round::leave_out(const std::string& node, const std::string& cause, bool withdrawn) {
  if (sum_) sum_->drop(node, withdrawn);
  if (!sum_ || !sum_->counts(node)) fail(seats_.at(node), cause);
}

void Round::take_result(const std::string& node, const Message& result) {
  if (!awaits(node)) return;
  Seat& seat = seats_.at(node);
  try {
    seat.reply = reply_in(result, !request_.least_summed);
  } catch (const FormatError& error) {
    fail(seat, fmt::format("its reply was rejected: {}", error.what()));
  }
  const auto update = result.files.find("update");
  if (seat.reply.contains("error")) {
    seat.state = State::kFailed;
  } else if (!request_.trains || request_.least_summed) {
    seat.state = State::kCounted;
  } else if (update == result.files.end()) {
    fail(seat, rejection(result.trouble.empty() ? "is missing" : result.trouble));
  } else {
    seat.state = State::kChecking;
    seat.update = update->second;
    floor_.effects.emplace_back(Check{serial_, node, seat.update, parts_.at(kModelPart)});
  }
  seat.reply["total_s"] = in_seconds(floor_.now - begun_);
  settle();
}

void Round::take_answer(const std::string& node, const Message& answer) {
  if (!sum_ || !sum_->expects(node, answer)) return;
  try {
    if (answer.head.contains("error")) {
      const std::string cause = answer.text("error").substr(0, 1000);
      if (answer.head.contains("breach")) throw FormatError(cause);
      leave_out(node, cause);
    } else if (sum_->phase() == Phase::kMasked && !answer.files.contains("update")) {
      leave_out(node, rejection(answer.trouble.empty() ? "is missing" : answer.trouble));
    } else {
      sum_->take(node, floor_.presence(node).fingerprint, answer);
    }
  } catch (const FormatError& error) {
    fail(seats_.at(node), error.what());
    return abandon("the protocol of secure aggregation was broken, so nothing is unmasked");
  }
  settle();
}

void Round::take_verdict(const std::string& node, const std::optional<std::string>& fault) {
  Seat& seat = seats_.at(node);
  if (!collecting_ || seat.state != State::kChecking) return;
  seat.state = State::kCounted;
  if (fault) fail(seat, rejection(*fault));
  settle();
}

void Round::take_reduction(Files parts, const std::string& error) {
  end(std::move(parts), error);
}

void Round::advance() {
  if (!collecting_) return;
  for (auto& [node, seat] : seats_) {
    const Presence presence = floor_.presence(node);
    if (presence.revoked && seat.state != State::kFailed) {
      leave_out(node, "it has been revoked", true);
    }
    // An update that came in time is still checked and counted.
    if (!waits_for(node)) continue;
    if (request_.deadline && floor_.now >= asked_ + *request_.deadline) {
      leave_out(node,
                fmt::format("it missed the deadline of {} s", in_seconds(*request_.deadline)));
    } else if (!presence.connection && floor_.now >= presence.since + request_.patience) {
      leave_out(node,
                fmt::format("it has been offline for over {} s", in_seconds(request_.patience)));
    }
  }
  settle();
}

std::optional<Millis> Round::alarm() const {
  std::optional<Millis> first;
  const auto consider = [&](Millis time) { first = std::min(first.value_or(time), time); };
  for (const auto& [node, seat] : seats_) {
    if (!waits_for(node)) continue;
    if (request_.deadline) consider(asked_ + *request_.deadline);
    if (const Presence presence = floor_.presence(node); !presence.connection) {
      consider(presence.since + request_.patience);
    }
  }
  return first;
}

void Round::cancel() {
  if (collecting_) release();
}

void Round::fail(Seat& seat, const std::string& message) {
  seat = {State::kFailed, {{"error", message}}};
}

std::uint64_t Round::count(State state) const {
  return std::ranges::count(seats_, state, [](const auto& seat) { return seat.second.state; });
}

void Round::settle() {
  if (attempts_ == 0 && seats_.size() - count(State::kFailed) < request_.least) {
    return abandon(shortfall(request_.least, seats_.size(), count(State::kFailed)));
  }
  if (count(State::kAwaited) + count(State::kChecking) > 0) return;
  if (request_.least_summed) return settle_sum();
  release();
  std::vector<Update> updates;
  Files single;
  for (const auto& [node, seat] : seats_) {
    if (!seat.update) continue;
    updates.push_back({node, seat.update, number_of(member(seat.reply, "samples"))});
    single[node] = seat.update;
  }
  if (!request_.trains || !request_.method) return end(std::move(single), "");
  floor_.effects.emplace_back(Reduce{serial_, {*request_.method, parts_, std::move(updates)}});
}

void Round::settle_sum() {
  bool is_new_phase = !sum_;
  if (!sum_) {
    Names trained;
    for (const auto& [node, seat] : seats_) {
      if (seat.state == State::kCounted) trained.insert(node);
    }
    sum_.emplace(random_secret(), std::move(trained), *request_.least_summed);
    ++attempts_;
  }
  while (const auto refusal = sum_->unsatisfied()) leave_out(refusal->first, refusal->second);
  if (const std::optional<std::string> shortfall = sum_->shortfall()) return abandon(*shortfall);
  if (sum_->awaited().empty()) {
    try {
      if (std::optional<Opening> opening = sum_->proceed()) {
        release();
        floor_.effects.emplace_back(
            Reduce{serial_, {*request_.method, parts_}, std::move(opening)});
        return;
      }
    } catch (const FormatError& error) {
      return abandon(error.what());
    }
    is_new_phase = true;
  }
  if (!is_new_phase) return;
  asked_ = floor_.now;
  for (const std::string& node : sum_->awaited()) ask(node);
}

void Round::abandon(const std::string& error) {
  release();
  end({}, error);
}

void Round::release() {
  collecting_ = false;
  sum_.reset();
  for (const auto& [node, seat] : seats_) greet(node, true);
}

void Round::end(Files files, const std::string& error) {
  json::object replies;
  for (auto& [node, seat] : seats_) {
    if (seat.state == State::kCounted || seat.state == State::kFailed) replies[node] = seat.reply;
    seat.update.reset();
  }
  parts_.clear();
  outcome_ = {{{"type", "outcome"}, {"ticket", request_.ticket}, {"replies", std::move(replies)}},
              std::move(files)};
  if (!error.empty()) outcome_->head["error"] = error;
}

}  // namespace ripstop::federated
