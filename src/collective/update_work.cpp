#include "collective/update_work.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop {

BlockGrid::BlockGrid(std::span<const Parameter> parameters) {
  for (const Parameter& parameter : parameters) {
    elements_.push_back(parameter.rows * parameter.row_size);
    firsts_.push_back(firsts_.back() + blocks_in(elements_.back()));
  }
}

BlockGrid::Block BlockGrid::at(std::size_t block) const {
  const auto parameter =
      static_cast<std::size_t>(std::ranges::upper_bound(firsts_, block) - firsts_.begin()) - 1;
  const std::size_t begin = (block - firsts_[parameter]) * kBlockElements;
  return {parameter, begin, std::min(kBlockElements, elements_[parameter] - begin)};
}

UpdateWork::UpdateWork(const BlockGrid& grid, const CommittedSums& gradient,
                       std::span<const ParameterUpdate> updates, const UpdateOptions& options)
    : grid_(grid),
      gradient_(gradient),
      updates_(updates),
      options_(options),
      parts_(updates.size()) {
  const GradientLayout& layout = gradient.layout;
  for (std::size_t i = 0; i < updates.size(); ++i) {
    const GradientForm form = layout.form(gradient.sums, i);
    if (updates[i].weights == nullptr || form == GradientForm::kAbsent) continue;
    if (form == GradientForm::kSparse || layout.parameter(i).dtype != DType::kFloat32) {
      throw UsageError(
          fmt::format("parameter {} needs a dense float32 gradient for the fused update", i));
    }
    Part& part = parts_[i];
    part.gradient = layout.blocks(gradient.sums, i);
    if (part.gradient) continue;
    part.total.resize(grid.elements_of(i));
    layout.mean(gradient.sums, {}, i, 1, part.total.data());
    const Term whole{.data = reinterpret_cast<const std::byte*>(part.total.data())};
    part.gradient.emplace(kernels_, std::vector<MarkedTerm>{{whole}}, part.total.size());
  }
}

Addends UpdateWork::gradient_of(const BlockGrid::Block& block) {
  const std::span<const Term> terms =
      parts_[block.parameter].gradient->terms_of(block.begin / kBlockElements);
  const auto floats = [](const Term& term) { return reinterpret_cast<const float*>(term.data); };
  if (terms.size() == 1) return {floats(terms[0])};
  if (terms.size() == 2) return {floats(terms[0]), floats(terms[1])};
  tree_sum(kernels_, terms, block.count, reinterpret_cast<std::byte*>(scratch_.data()));
  return {scratch_.data()};
}

double UpdateWork::measure(std::size_t block) {
  const BlockGrid::Block at = grid_.at(block);
  return parts_[at.parameter].gradient ? sum_of_squares(gradient_of(at), at.count) : 0;
}

UpdateOutcome UpdateWork::settle(std::span<const double> squares) {
  // Parameter by parameter, so that the norm does not depend on where a model is cut.
  std::vector<Square> by_parameter;
  for (std::size_t i = 0; i < parts_.size() && needs_norms(); ++i) {
    const auto own = squares.subspan(grid_.first_of(i), blocks_in(grid_.elements_of(i)));
    by_parameter.push_back(
        {updates_[i].place, updates_[i].optimizer, std::accumulate(own.begin(), own.end(), 0.0)});
  }
  if (gradient_.gather && needs_norms()) by_parameter = gradient_.gather(by_parameter);
  std::map<std::uint32_t, double> totals;  // By optimizer.
  for (const Square& square : by_parameter) totals[square.optimizer] += square.value;

  UpdateOutcome outcome{.applied = std::vector<bool>(parts_.size())};
  for (const auto& [optimizer, total] : totals) {
    outcome.overflowed |= options_.loss_scale && !std::isfinite(total);
  }
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    if (!parts_[i].gradient) continue;
    const ParameterUpdate& update = updates_[i];
    double scale = 1 / (gradient_.weight * options_.loss_scale.value_or(1));
    const double norm = std::sqrt(totals[update.optimizer]) * scale;
    if (options_.loss_scale && !std::isfinite(norm)) continue;
    // As in torch's clip_grad_norm_. A norm that is NaN makes the weights so, which is noticed.
    if (options_.clip_norm) scale *= std::min(*options_.clip_norm / (norm + 1e-6), 1.0);
    parts_[i].stepper.emplace(update.rule, update.steps, scale);
    outcome.applied[i] = true;
  }
  return outcome;
}

void UpdateWork::advance(const BlockGrid::Block& block, Moments before, Moments after,
                         float* delta) {
  const ParameterUpdate& update = updates_[block.parameter];
  if (const auto& stepper = parts_[block.parameter].stepper) {
    stepper->advance(gradient_of(block), before, after, delta, update.weights + block.begin,
                     block.count);
  } else if (update.weights != nullptr && update.steps > 0 && before != after) {
    for (std::size_t i = 0; i < update.rule.moments(); ++i) {
      std::copy_n(before.at(i), block.count, after.at(i));
    }
  }
}

void UpdateWork::apply(std::size_t block, const float* delta) const {
  const auto [parameter, begin, count] = grid_.at(block);
  if (const auto& stepper = parts_[parameter].stepper) {
    stepper->apply(delta, updates_[parameter].weights + begin, count);
  }
}

}  // namespace ripstop
