#include "simulation_model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <utility>

#include "base/hash.h"
#include "simulation_scheduler.h"

namespace ripstop::simulation {
namespace {

/// Values of such different sizes that another order of addition gives other bits.
float scattered(Dice& dice) {
  const std::uint64_t bits = dice.roll();
  const auto fraction = static_cast<float>(static_cast<std::int32_t>(bits));
  return fraction / static_cast<float>(std::uint64_t{1} << (25 + (bits >> 60)));
}

template <class T>
Tensor tensor_of(std::string name, DType dtype, std::span<T> values) {
  return {std::move(name), dtype, {std::ssize(values)}, values.data()};
}

template <class T>
std::vector<T> values_of(const Snapshot& snapshot, const std::string& name) {
  const auto bytes = std::ranges::find(snapshot.tensors, name, &Tensor::name)->bytes();
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
  return values;
}

constexpr UpdateRule kRule{.lr = 0.1, .momentum = 0.9};

}  // namespace

std::uint64_t Total::digest() const {
  std::uint64_t digest = std::isnan(loss) ? 0 : std::bit_cast<std::uint64_t>(loss);
  for (const std::uint64_t prediction : predictions) digest = mix(digest ^ prediction);
  return digest;
}

FusedWeights::FusedWeights() {
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    parts_[i].weights.resize(kParameters[i].row_size);
    parts_[i].momentum.resize(kParameters[i].row_size);
  }
}

void FusedWeights::update(Job& job) {
  const bool shared = job.update_is_shared();
  std::vector<ParameterUpdate> updates(parts_.size());
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    Part& part = parts_[i];
    if (i == kSparseParameter) continue;
    if (part.lent != nullptr && !shared) {
      std::copy_n(std::exchange(part.lent, nullptr), part.momentum.size(), part.momentum.begin());
    }
    float* own = part.lent == nullptr ? part.momentum.data() : nullptr;
    updates[i] = {part.weights.data(), kRule, 0, part.steps, {own}};
  }
  // A limit that is never reached, but for which the workers must agree on the norm.
  const UpdateOutcome outcome = job.update(updates, {.clip_norm = 1e30});
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    parts_[i].steps += outcome.applied[i] ? 1 : 0;
    if (shared && parts_[i].steps > 0) parts_[i].lent = job.moment(i, 0);
  }
}

void FusedWeights::update_plainly(std::size_t parameter, std::span<const float> sum,
                                  double weight) {
  Part& part = parts_.at(parameter);
  for (std::size_t i = 0; i < sum.size(); ++i) {
    part.momentum[i] = (static_cast<float>(kRule.momentum) * part.momentum[i]) +
                       (sum[i] * static_cast<float>(1 / weight));
    part.weights[i] -= static_cast<float>(kRule.lr) * part.momentum[i];
  }
}

std::uint64_t FusedWeights::digest() const {
  std::uint64_t digest = 0;
  for (const Part& part : parts_) {
    digest = mix(digest ^ fast_hash(std::as_bytes(std::span(part.weights))));
  }
  return digest;
}

void FusedWeights::add_to(Snapshot& snapshot) const {
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const Part& part = parts_[i];
    const std::string name = "fused." + std::to_string(i);
    const std::span momentum(part.lent != nullptr ? part.lent : part.momentum.data(),
                             part.momentum.size());
    snapshot.tensors.push_back(tensor_of(name, DType::kFloat32, std::span(part.weights)));
    snapshot.tensors.push_back(tensor_of(name + ".momentum", DType::kFloat32, momentum));
    snapshot.tensors.push_back(
        tensor_of(name + ".steps", DType::kUInt64, std::span(&part.steps, 1)));
  }
}

void FusedWeights::restore(const Snapshot& snapshot) {
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const std::string name = "fused." + std::to_string(i);
    parts_[i] = {values_of<float>(snapshot, name), values_of<float>(snapshot, name + ".momentum"),
                 nullptr, values_of<std::uint64_t>(snapshot, name + ".steps").at(0)};
  }
}

Model::Model() {
  for (std::size_t i = 0; i < kParameters.size(); ++i) {
    weights_[i].resize(kParameters[i].rows * kParameters[i].row_size);
  }
}

Output Model::compute(const MicroBatch& batch, std::optional<double> weight) const {
  Output output;
  std::uint64_t input = mix(digest() ^ batch.load_seed) ^ batch.compute_seed;
  for (const std::uint64_t sample : batch.samples) {
    input = output.predictions.emplace_back(mix(input ^ sample));
  }
  Dice dice(input);
  output.weight = weight.value_or(dice.between(0, 5));
  output.buffer = dice.roll();
  // A micro-batch without weight gives NaN, as a mean over no tokens does.
  const auto value = [&] {
    return output.weight == 0 ? std::numeric_limits<float>::quiet_NaN() : scattered(dice);
  };
  output.loss = value();
  for (std::size_t i = 0; i < kParameters.size(); ++i) {
    for (std::int64_t row = 0; std::cmp_less(row, kParameters[i].rows); ++row) {
      if (i != 0 && !dice.one_in(4)) continue;
      output.gradients[i][row].resize(kParameters[i].row_size);
      std::ranges::generate(output.gradients[i][row], value);
    }
  }
  return output;
}

void Model::update(const Total& total, std::uint64_t seed) {
  for (std::size_t i = 0; i < kParameters.size(); ++i) {
    for (const auto& [row, values] : total.gradients[i]) {
      const std::size_t first = static_cast<std::size_t>(row) * values.size();
      for (std::size_t j = 0; j < values.size(); ++j) weights_[i][first + j] -= values[j];
      absorb(fast_hash(std::as_bytes(std::span(values))));
    }
  }
  buffer_ = total.buffer;
  absorb(total.digest() ^ seed);
}

void Model::absorb(std::uint64_t value) {
  history_ = mix(history_ ^ value);
}

std::uint64_t Model::digest() const {
  std::uint64_t digest = mix(history_ ^ fused.digest()) ^ buffer_;
  for (const std::vector<float>& weights : weights_) {
    digest = mix(digest ^ fast_hash(std::as_bytes(std::span(weights))));
  }
  return digest;
}

Snapshot Model::capture() {
  Snapshot snapshot{{tensor_of("buffer", DType::kUInt64, std::span(&buffer_, 1)),
                     tensor_of("uses", DType::kUInt8, std::span(uses))},
                    {{"history", std::to_string(history_)}}};
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    snapshot.tensors.push_back(
        tensor_of(std::to_string(i), DType::kFloat32, std::span(weights_[i])));
  }
  fused.add_to(snapshot);
  return snapshot;
}

void Model::restore(const Snapshot& snapshot) {
  buffer_ = values_of<std::uint64_t>(snapshot, "buffer").at(0);
  uses = values_of<std::uint8_t>(snapshot, "uses");
  fused.restore(snapshot);
  history_ = std::stoull(snapshot.fields.at(0).value);
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    weights_[i] = values_of<float>(snapshot, std::to_string(i));
  }
}

}  // namespace ripstop::simulation
