#include "collective/named/team.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "collective/named/forum.h"
#include "collective/named/negotiation.h"
#include "kernels/scale.h"
#include "ripstop/errors.h"

namespace ripstop::named {
namespace {

std::vector<std::size_t> first_of_each(const Members& members) {
  std::vector<std::size_t> firsts;
  firsts.reserve(members.size());
  std::map<std::string, std::size_t> hosts;
  for (const Card& card : members.cards) {
    firsts.push_back(hosts.emplace(card.host, firsts.size()).first->second);
  }
  return firsts;
}

std::vector<std::size_t> distinct(const std::vector<std::size_t>& ranks) {
  const std::set<std::size_t> sorted(ranks.begin(), ranks.end());
  return {sorted.begin(), sorted.end()};
}

}  // namespace

Team::Team(const Entrance& entrance, const Members& members, std::unique_ptr<Wire> wire,
           Timeouts timeouts, std::function<void()> check,
           std::function<bool(std::size_t)> has_left)
    : members_(members),
      first_of_(first_of_each(members)),
      firsts_(distinct(first_of_)),
      wire_(std::move(wire)),
      call_{"the transfer", timeouts.transfer},
      draining_(timeouts.draining),
      check_(std::move(check)),
      has_left_(std::move(has_left)),
      group_(entrance.group, members.near_at(&Card::group_address), members.own_near,
             timeouts.forming, check_) {
  if (spans_hosts() && !wire_) throw UsageError("a process set on several hosts needs a wire.");
}

void Team::all_reduce(Input input, Output output, DType dtype, ReduceOp op) {
  if (!spans_hosts()) {
    group_.all_reduce(call_, input, output, dtype, op);
    return;
  }
  const bool first = group_.rank() == 0;
  // A host's sum may be beyond the range of float16, where its mean is not.
  const bool by_sums = op == ReduceOp::kAverage && dtype != DType::kFloat16;
  const ReduceOp partial = by_sums ? ReduceOp::kSum : op;
  std::vector<Input> terms(group_.size());
  terms[0] = input;
  group_.reduce_scatter(call_, terms, first ? output : Output(), dtype, partial);
  if (first) {
    reduce_among_firsts(output, dtype, partial);
    if (by_sums) scale(dtype, output, output.data(), 1, size());
  }
  std::vector<Output> results(group_.size());
  results[0] = output;
  group_.all_to_all(call_, std::vector(group_.size(), first ? Input(output) : Input()), results);
}

void Team::reduce_among_firsts(Output data, DType dtype, ReduceOp op) {
  const std::vector<Output> shares = shares_of(data, size_of(dtype), firsts_.size());
  std::vector<Output> slices(size());
  for (std::size_t host = 0; host < firsts_.size(); ++host) slices[firsts_[host]] = shares[host];
  const Output own = slices[rank()];

  std::vector<std::byte> memory(own.size() * firsts_.size());
  std::vector<Output> received(size());
  std::vector<Input> folded(size());
  for (std::size_t host = 0; host < firsts_.size(); ++host) {
    received[firsts_[host]] = Output(memory).subspan(host * own.size(), own.size());
    folded[firsts_[host]] = own;
  }
  // A host's mean counts once for each of its ranks.
  std::vector<const std::byte*> terms;
  for (const std::size_t first : op == ReduceOp::kAverage ? first_of_ : firsts_) {
    terms.push_back(first == rank() ? own.data() : received[first].data());
  }
  cross({slices.begin(), slices.end()}, received);
  reducer_for(dtype, op)(terms, own.size() / size_of(dtype), own.data());
  cross(folded, slices);
}

void Team::reduce_scatter(std::span<const Input> inputs, Output output, DType dtype, ReduceOp op) {
  if (!spans_hosts()) {
    group_.reduce_scatter(call_, inputs, output, dtype, op);
    return;
  }
  std::vector<std::byte> memory(output.size() * size());
  const std::vector<Output> received = shares_of(Output(memory), output.size(), size());
  all_to_all(inputs, received);
  std::vector<const std::byte*> terms;
  for (const Output term : received) terms.push_back(term.data());
  reducer_for(dtype, op)(terms, output.size() / size_of(dtype), output.data());
}

void Team::all_to_all(std::span<const Input> inputs, std::span<const Output> outputs) {
  if (spans_hosts()) cross({inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()});
  std::vector<Input> near_inputs;
  std::vector<Output> near_outputs;
  for (const std::size_t peer : members_.near) {
    near_inputs.push_back(inputs[peer]);
    near_outputs.push_back(outputs[peer]);
  }
  group_.all_to_all(call_, near_inputs, near_outputs);
}

/// Exchanges the pieces of the ranks on other hosts.
void Team::cross(std::vector<Input> inputs, std::vector<Output> outputs) {
  for (const std::size_t peer : members_.near) inputs[peer] = outputs[peer] = {};
  wire_->begin(inputs, outputs);
  const auto start = Clock::now();
  for (auto last_there = start; const auto awaited = wire_->finish(kNapTime);) {
    check_();
    // Gloo waits on if a peer dies within a message. One that has left may also just be done.
    if (!has_left_(*awaited)) last_there = Clock::now();
    if (Clock::now() - last_there > draining_) {
      throw JobFailed(desertion_of({members_.names[*awaited]}));
    }
    if (Clock::now() - start < call_.timeout) continue;
    std::vector<int> partners;
    for (std::size_t peer = 0; peer < size(); ++peer) {
      if (!inputs[peer].empty() || !outputs[peer].empty()) partners.push_back(members_.names[peer]);
    }
    throw JobFailed(fmt::format("the transfer between rank {} and {} timed out after {:g} s.",
                                members_.names[rank()], list_ranks(partners),
                                call_.timeout.count()));
  }
}

}  // namespace ripstop::named
