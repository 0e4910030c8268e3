#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "coordinator/sum_round.h"
#include "ripstop/state.h"
#include "worker/link.h"
#include "worker/time_meter.h"

namespace ripstop {

/// Writes a snapshot into a new shared buffer, as safetensors.
std::shared_ptr<const Buffer> publish(Link& link, const Snapshot& snapshot);

/// Ends a pass through a split model: `Session::start_over` must be given the message.
struct Interruption : std::exception {
  explicit Interruption(ToWorker message) : message(std::move(message)) {}

  ToWorker message;
};

/// A worker's conversation with the coordinator outside of passes. It numbers the script's calls,
/// and answers what is asked at barriers. While it is detached, it plans its own passes.
class Session {
 public:
  /// What the worker is doing, for the report if it fails.
  struct Activity {
    std::string place = "outside the training loop";
    std::optional<std::uint32_t> engine;
    std::vector<std::uint64_t> samples;
    bool first_gradient = false;
    /// Adds what the core carries to the last good state.
    std::function<void(Snapshot&)> complete;
  };

  explicit Session(std::unique_ptr<Link> link);

  [[nodiscard]] Link& link() const { return *link_; }
  [[nodiscard]] std::uint32_t calls() const { return calls_; }
  std::uint32_t next_job_number() { return jobs_++; }

  /// The next message. Throws Dismissed or JobFailed in place of returning Dismiss.
  ToWorker receive();
  /// The same, if one has come.
  std::optional<ToWorker> poll();
  /// Does for a message from the link what those two do.
  ToWorker accept(ToWorker message);
  void report(const Computed& computed);
  /// For the step time limit, which begins anew with each micro-batch and spares those who wait.
  void report_waiting(bool waiting);
  /// Any thread may call it.
  void ask_to_halt();
  /// How often it has been recalled or detached. After each time, others may still read its old
  /// buffers.
  [[nodiscard]] std::uint32_t recalls() const { return recalls_; }

  /// Announces the script's next call.
  std::variant<Skip, Admit> enter(CallSpec spec, const std::string& device,
                                  const PipelineOptions& pipeline);
  /// Takes the stage and the state that it has been given.
  void admit(const Admit& admission, State& state);

  /// Of a split model, within a call.
  [[nodiscard]] std::optional<std::uint32_t> stage() const;
  /// Whether it has thrown StepVoided, and `enter_again` has yet to follow.
  [[nodiscard]] bool voided() const { return voided_; }
  /// Returns Skip or Admit.
  ToWorker enter_again();
  /// It has left the state that its call began with.
  void note_progress() { entry_.reached = Reached::kBoundary; }

  /// Waits at a barrier, giving digests and snapshots of `state` on demand. Returns Proceed, Halt,
  /// Plan or Route; or, if the job has gone on without this worker, what `enter` would.
  ToWorker arrive(const Request& request, State& state, std::optional<BufferId> offer = {});

  /// Readies the memory for one at the next boundary.
  void expect_checkpoint();

  /// Answers a Recall or a Restart that has come in a pass. Returns what `arrive` would.
  ToWorker start_over(const ToWorker& order);

  /// Restores `state` from buffers that the last message has named.
  void restore(std::span<const BufferId> parts, State& state);

  /// Arrives at the end of the call. Returns its record if it has ended without this worker.
  std::optional<Skip> end_call(const Request& request, State& state);

  /// Copies `state` now, and leaves `end_call` to `settle`.
  void end_call_later(const Request& request, State& state);
  void settle();

  void finish();
  void fail(const Fault& fault, const Snapshot* last_good);

  Activity activity;
  TimeMeter time;
  std::optional<std::uint32_t> threads;
  std::vector<Field> environment;
  std::unique_ptr<Transport> transport;

 private:
  struct Parting {
    Request request;
    std::shared_ptr<const Buffer> state;
  };

  /// The round of a pass that this worker does alone.
  struct Solo {
    Tickets tickets;
    Effects effects;
    std::optional<SumRound> round;
  };

  void answer(const Recall& recall);
  void assign(const std::optional<Assignment>& assignment);
  ToWorker wait_at_barrier(State& state);
  ToWorker go_on_alone();

  std::unique_ptr<Link> link_;
  std::uint32_t calls_ = 0;
  std::uint32_t jobs_ = 0;
  bool in_call_ = false;
  bool led_;  // Whether it was the leader when the script came out of its latest call.
  Enter entry_;
  Splitter* splitter_ = nullptr;  // Of the latest call.
  bool voided_ = false;
  bool left_split_ = false;
  std::optional<BufferId> offer_;  // At the last barrier.
  Recalled standing_;              // What a new coordinator has to know.
  std::atomic<bool> halting_ = false;
  std::uint32_t recalls_ = 0;
  std::size_t state_bytes_ = 0;  // At the last capture.
  std::optional<Solo> solo_;
  std::optional<Parting> parting_;
  std::optional<Outcome> dismissal_;
};

/// A state that is fixed: it can be captured, but not restored.
class FixedState : public State {
 public:
  explicit FixedState(Snapshot snapshot) : snapshot_(std::move(snapshot)) {}
  Snapshot capture() override { return snapshot_; }
  void restore(const Snapshot& snapshot) override;

 private:
  Snapshot snapshot_;
};

}  // namespace ripstop
