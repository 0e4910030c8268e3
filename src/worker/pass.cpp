#include "worker/pass.h"

#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "base/overloaded.h"
#include "checkpoint/safetensors.h"
#include "ripstop/errors.h"
#include "worker/party.h"

namespace ripstop {

Pass::Pass(Session& session, const Plan& plan, GradientMemory* memory)
    : session_(session), memory_(memory) {
  begin(plan);
}

void Pass::begin(const Plan& plan) {
  subtrees_.assign(plan.subtrees.begin(), plan.subtrees.end());
  share_ = subtrees_.empty() ? EngineRange{}
                             : EngineRange{subtrees_.front().begin, subtrees_.back().end};
  computing_ = false;
  piece_ = {};
  gathered_ = {};
  sums_.clear();
  reduced_ = nullptr;
  exchanged_.clear();
  held_.clear();
  if (evaluates()) return;
  memory_->subtree.clear();
  if (std::exchange(memory_->recalls, session_.recalls()) != session_.recalls()) {
    for (BufferPool* pool : {&memory_->sums, &memory_->replicas, &memory_->model_buffers}) {
      pool->retire();
    }
  }
  if (memory_->device_sums != nullptr) memory_->device_sums->clear();
}

const Buffer& Pass::hold(std::shared_ptr<const Buffer> buffer) {
  return *held_.emplace_back(std::move(buffer));
}

std::optional<std::uint32_t> Pass::next_engine() {
  if (computing_) throw UsageError("the previous micro-batch has not been submitted");
  while (!commit_) {
    std::optional<ToWorker> message = subtrees_.empty() ? session_.receive() : session_.poll();
    if (!message) break;
    handle(std::move(*message));
  }
  return commit_ ? std::nullopt : std::optional(begin_engine());
}

std::uint32_t Pass::begin_engine() {
  if (computing_) throw UsageError("the previous micro-batch has not been submitted");
  computing_ = true;
  computing_since_ = session_.link().now();
  return engine();
}

void Pass::handle(ToWorker message) {
  if (const auto* plan = std::get_if<Plan>(&message)) {
    subtrees_.insert(subtrees_.end(), plan->subtrees.begin(), plan->subtrees.end());
  } else if (const auto* slice = std::get_if<Reduce>(&message)) {
    reduce(*slice);
  } else if (const auto* order = std::get_if<Exchange>(&message)) {
    if (std::optional<ToWorker> next = exchange(*order)) handle(session_.accept(std::move(*next)));
  } else if (is_any<Recall, Restart>(message)) {
    if (session_.stage()) throw Interruption(std::move(message));
    begin(std::get<Plan>(session_.start_over(message)));
  } else if (!std::holds_alternative<Post>(message)) {
    accept(std::get<Commit>(std::move(message)));
  }
}

std::vector<std::uint32_t> Pass::queued(std::size_t count) const {
  std::vector<std::uint32_t> engines;
  auto begun = static_cast<std::uint32_t>(piece_.reports.size()) + (computing_ ? 1 : 0);
  for (const EngineRange& subtree : subtrees_) {
    for (std::uint32_t engine = subtree.begin + std::exchange(begun, 0); engine < subtree.end;
         ++engine) {
      if (engines.size() == count) return engines;
      engines.push_back(engine);
    }
  }
  return engines;
}

std::uint32_t Pass::engine() const {
  return subtrees_.front().begin + static_cast<std::uint32_t>(piece_.reports.size());
}

void Pass::check_computing(double weight) const {
  if (!computing_) throw UsageError("there is no micro-batch to submit");
  if (!std::isfinite(weight) || weight < 0) {
    throw UsageError(
        fmt::format("a micro-batch's weight must be finite and at least 0, but is {}.", weight));
  }
}

void Pass::submit_early(double weight, std::size_t parameter, const Gradient& gradient) {
  check_computing(weight);
  if (evaluates() || memory_->device_sums != nullptr) {
    throw UsageError("this pass has no gradient in the Job's memory");
  }
  memory_->subtree.add_early(subtrees_.front(), engine(), weight, parameter, gradient);
}

void Pass::submit(const Contribution& contribution) {
  check_computing(contribution.weight);
  const EngineRange subtree = subtrees_.front();
  const std::uint32_t engine = this->engine();
  if (evaluates()) {
    gathered_.append(contribution.tensors);
  } else {
    if (memory_->device_sums == nullptr) {
      memory_->subtree.add(subtree, {engine, contribution.weight, contribution.gradients});
    }
    if (engine == 0 && !contribution.tensors.empty()) {
      const Snapshot buffers{contribution.tensors, {}};
      const SafetensorsWriter writer(buffers);
      const Buffer& out = hold(memory_->model_buffers.take(writer.size_bytes()));
      writer.write(out.bytes);
      piece_.piece.tensors = out.id;
    }
  }
  piece_.reports.push_back({contribution.weight, contribution.metrics, contribution.shard,
                            (session_.link().now() - computing_since_).count()});
  computing_ = false;
  if (engine + 1 == subtree.end) {
    publish_piece();
  } else {
    session_.report_waiting(false);
  }
}

void Pass::restart_subtree() {
  if (!computing_ || evaluates()) throw UsageError("there is no micro-batch to withdraw");
  memory_->subtree.clear();
  piece_ = {};
  computing_ = false;
}

void Pass::publish_piece() {
  piece_.piece.engines = subtrees_.front();
  subtrees_.pop_front();
  if (auto sum = evaluates() ? nullptr : memory_->subtree.take()) {
    piece_.piece.sum = hold(std::move(sum)).id;
  }
  if (!gathered_.tensors().empty()) {
    piece_.piece.tensors = hold(publish(session_.link(), {gathered_.tensors(), {}})).id;
    gathered_ = {};
  }
  session_.report(std::exchange(piece_, {}));
}

void Pass::open_sums(const std::vector<Piece>& pieces) {
  if (!sums_.empty()) return;
  for (const Piece& piece : pieces) {
    sums_.push_back({piece.engines.begin, hold(session_.link().open(piece.sum.value())).bytes});
  }
}

void Pass::reduce(const Reduce& order) {
  open_sums(order.pieces);
  if (reduced_ == nullptr) reduced_ = &hold(memory_->sums.take(memory_->layout.size_bytes()));
  memory_->layout.reduce_slice(sums_, order.slice, order.slices, reduced_->bytes);
  session_.link().send(Reduced{order.slice, reduced_->id});
}

std::optional<ToWorker> Pass::exchange(const Exchange& order) {
  OrderedParty party(session_, order);
  const auto since = TimeMeter::Clock::now();
  try {
    Exchanged done{order.party};
    if (memory_->device_sums != nullptr) {
      memory_->device_sums->exchange(party);
    } else {
      done.pieces = exchange_between_hosts(order, party);
    }
    session_.link().send(done);
  } catch (const Error& error) {
    session_.link().send(ExchangeFailed{order.party, error.what(), party.blamed});
  }
  session_.time.add_waiting(since);
  return std::move(party.next);
}

std::vector<Piece> Pass::exchange_between_hosts(const Exchange& order, Party& party) {
  if (!session_.transport) throw UsageError("the program has given its Worker no Transport");
  exchanged_.clear();  // The coordinator has dropped the result of an earlier exchange.
  std::vector<SharedSum> own;
  own.reserve(order.pieces.size());
  for (const Piece& piece : order.pieces) {
    own.push_back({piece.engines, session_.link().open(piece.sum.value())});
  }
  const std::size_t size = memory_->layout.size_bytes();
  const SumBuffers buffers{[&] { return memory_->sums.take(size); },
                           [&] { return memory_->replicas.take(size); }};
  exchanged_ = exchange_sums(memory_->layout, own, buffers, *session_.transport, party);
  std::vector<Piece> pieces;
  pieces.reserve(exchanged_.size());
  for (const SharedSum& sum : exchanged_) pieces.push_back({sum.engines, sum.buffer->id});
  return pieces;
}

void Pass::accept(Commit commit) {
  Link& link = session_.link();
  if (!evaluates()) open_sums(commit.pieces);
  for (const BufferId slice : commit.slices) slices_.emplace_back(hold(link.open(slice)).bytes);
  for (const BufferId offer : commit.offers) offers_.push_back(link.open(offer));
  for (const BufferId tensors : commit.tensors) {
    Snapshot part = read_safetensors(hold(link.open(tensors)).bytes);
    if (evaluates()) {
      gathered_.append(part.tensors);
    } else {
      model_buffers_ = std::move(part.tensors);
    }
  }
  commit_ = std::move(commit);
}

const std::vector<Tensor>& Pass::tensors() const {
  return evaluates() ? gathered_.tensors() : model_buffers_;
}

void Pass::read_gradient(std::size_t parameter, void* out) const {
  memory_->layout.mean(sums_, slices_, parameter, commit().weight, out);
}

}  // namespace ripstop
