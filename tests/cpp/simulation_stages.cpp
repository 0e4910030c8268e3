#include "simulation_stages.h"

#include <algorithm>
#include <string>

#include "base/hash.h"

namespace ripstop::simulation {

std::uint64_t Stages::forward(std::size_t stage, const MicroBatch& batch,
                              std::uint64_t input) const {
  return mix(parts.at(stage).digest() ^ input) ^ batch.compute_seed;
}

Output Stages::backward(std::size_t stage, MicroBatch batch, std::uint64_t input,
                        const std::optional<Output>& later) const {
  batch.compute_seed ^= later ? mix(input ^ later->buffer) : input;
  return parts.at(stage).compute(batch, later ? std::optional(later->weight) : std::nullopt);
}

std::vector<Output> Stages::compute(const MicroBatch& batch) const {
  std::vector<std::uint64_t> inputs{0};
  for (std::size_t i = 0; i + 1 < parts.size(); ++i) inputs.push_back(forward(i, batch, inputs[i]));
  std::vector<Output> outputs(parts.size());
  std::optional<Output> later;
  for (std::size_t i = parts.size(); i-- > 0;)
    later = outputs[i] = backward(i, batch, inputs[i], later);
  return outputs;
}

void Stages::absorb(std::uint64_t value) {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (holds(i)) parts[i].absorb(value);
  }
}

std::uint64_t Stages::summary() const {
  return parts.size() == 1 ? digest() : conferred;
}

std::uint64_t Stages::digest() const {
  std::uint64_t digest = conferred;
  for (const Model& part : parts) digest = mix(digest ^ part.digest());
  return digest;
}

void Stages::narrow() {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!holds(i)) parts[i] = Model();
  }
}

Snapshot Stages::capture() {
  Snapshot all{{}, {{"conferred", std::to_string(conferred)}}};
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!holds(i)) continue;
    Snapshot part = parts[i].capture();
    const std::string prefix = std::to_string(i) + "/";
    for (Tensor& tensor : part.tensors) tensor.name.insert(0, prefix);
    std::ranges::copy(part.tensors, std::back_inserter(all.tensors));
    all.fields.push_back({prefix + part.fields.at(0).name, part.fields.at(0).value});
  }
  return all;
}

void Stages::restore(const Snapshot& snapshot) {
  narrow();
  conferred = std::stoull(std::ranges::find(snapshot.fields, "conferred", &Field::name)->value);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!holds(i)) continue;
    const std::string prefix = std::to_string(i) + "/";
    Snapshot part;
    for (const Tensor& tensor : snapshot.tensors) {
      if (tensor.name.starts_with(prefix)) part.tensors.emplace_back(tensor).name.erase(0, 2);
    }
    std::ranges::copy_if(snapshot.fields, std::back_inserter(part.fields),
                         [&](const Field& field) { return field.name.starts_with(prefix); });
    parts[i].restore(part);
  }
}

Split Stages::survey() {
  return {std::vector<StageSummary>(parts.size()), "cuts"};
}

void Stages::assign(const std::optional<Assignment>& assignment) {
  stage = assignment ? std::optional(assignment->stage) : std::nullopt;
}

}  // namespace ripstop::simulation
