// A chain of toy models, in which each one's result depends on all the others. Mostly it has one.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ripstop/pipeline.h"
#include "simulation_model.h"

namespace ripstop::simulation {

class Stages : public State, public Splitter {
 public:
  explicit Stages(std::uint32_t count) : parts(count) {}

  /// What `stage` hands on, if it has been handed `input`.
  [[nodiscard]] std::uint64_t forward(std::size_t stage, const MicroBatch& batch,
                                      std::uint64_t input) const;
  /// The stage after has given `later`, unless this is the last.
  [[nodiscard]] Output backward(std::size_t stage, MicroBatch batch, std::uint64_t input,
                                const std::optional<Output>& later) const;
  /// Both for all stages in turn.
  [[nodiscard]] std::vector<Output> compute(const MicroBatch& batch) const;

  /// In all stages that it holds.
  void absorb(std::uint64_t value);
  /// What all workers know of the state, also within a call.
  [[nodiscard]] std::uint64_t summary() const;
  [[nodiscard]] std::uint64_t digest() const;
  [[nodiscard]] Model& own() { return parts.at(stage.value_or(0)); }
  /// Spoils the other stages, as freeing them would.
  void narrow();

  Snapshot capture() override;
  void restore(const Snapshot& snapshot) override;
  Split survey() override;
  void assign(const std::optional<Assignment>& assignment) override;

  std::vector<Model> parts;
  std::optional<std::uint32_t> stage;
  std::uint64_t conferred = 0;  ///< Of all stages' digests after the last step.

 private:
  [[nodiscard]] bool holds(std::size_t part) const { return stage.value_or(part) == part; }
};

}  // namespace ripstop::simulation
