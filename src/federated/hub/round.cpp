#include "federated/hub/round.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "federated/update_check.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

constexpr std::uint64_t kMostSamples = std::uint64_t{1} << 40;
constexpr std::size_t kMostNodes = 4096;

Millis millis_of(const json::value& seconds) {
  const double value = number_of(seconds);
  if (!(value > 0 && value <= 1e9)) throw FormatError("a time is out of range");
  return Millis(std::llround(std::ceil(value * 1000)));
}

double in_seconds(Millis time) {
  return static_cast<double>(time.count()) / 1000;
}

/// Throws FormatError.
json::object reply_in(const Message& result) {
  json::object reply = object_of(result.at("reply"));
  if (!is_modest(reply, kMostReplyBytes)) throw FormatError("it is too large");
  if (const json::value* error = reply.if_contains("error")) return {{"error", string_of(*error)}};
  const std::uint64_t samples = count_of(member(reply, "samples"));
  if (samples == 0 || samples > kMostSamples) throw FormatError("its samples are out of range");
  return reply;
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
      begun_(floor.now) {
  for (const auto& [node, own] : request_.nodes) {
    seats_[node];
    greet(node, false);
  }
  advance();
}

bool Round::awaits(const std::string& node) const {
  const auto seat = seats_.find(node);
  return collecting_ && seat != seats_.end() && seat->second.state == State::kAwaited;
}

std::uint64_t Round::allowance(const std::string& node) const {
  return awaits(node) && request_.trains ? most_update_bytes(*parts_.at(kModelPart)) : 0;
}

void Round::greet(const std::string& node, bool holds) {
  const std::optional<ConnectionId> connection = floor_.presence(node).connection;
  json::object head{{"type", "task"}, {"experiment", experiment_}, {"ticket", request_.ticket}};
  if (!awaits(node)) {
    head["type"] = "release";
    if (holds && !collecting_) floor_.send(connection, std::move(head));
    return;
  }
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
  floor_.send(connection, std::move(head), std::move(files));
}

void Round::take_result(const std::string& node, const Message& result) {
  if (!awaits(node)) return;
  Seat& seat = seats_.at(node);
  try {
    seat.reply = reply_in(result);
  } catch (const FormatError& error) {
    fail(seat, fmt::format("its reply was rejected: {}", error.what()));
  }
  const auto update = result.files.find("update");
  if (seat.reply.contains("error")) {
    seat.state = State::kFailed;
  } else if (!request_.trains) {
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
    if (presence.revoked && seat.state != State::kFailed) fail(seat, "it has been revoked");
    // An update that came in time is still checked and counted.
    if (seat.state != State::kAwaited) continue;
    if (request_.deadline && floor_.now >= begun_ + *request_.deadline) {
      fail(seat, fmt::format("it missed the deadline of {} s", in_seconds(*request_.deadline)));
    } else if (!presence.connection && floor_.now >= presence.since + request_.patience) {
      fail(seat, fmt::format("it has been offline for over {} s", in_seconds(request_.patience)));
    }
  }
  settle();
}

std::optional<Millis> Round::alarm() const {
  std::optional<Millis> first;
  const auto consider = [&](Millis time) { first = std::min(first.value_or(time), time); };
  for (const auto& [node, seat] : seats_) {
    if (!awaits(node)) continue;
    if (request_.deadline) consider(begun_ + *request_.deadline);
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
  if (seats_.size() - count(State::kFailed) < request_.least) {
    release();
    return end({}, shortfall(request_.least, seats_.size(), count(State::kFailed)));
  }
  if (count(State::kAwaited) + count(State::kChecking) > 0) return;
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

void Round::release() {
  collecting_ = false;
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
