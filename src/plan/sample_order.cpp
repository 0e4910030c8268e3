#include "plan/sample_order.h"

#include <algorithm>
#include <bit>

#include "base/hash.h"
#include "plan/seeds.h"

namespace ripstop {

std::uint64_t permute(std::uint64_t position, std::uint64_t size, std::uint64_t seed) {
  // A Feistel network permutes the next even power of two. Applying it again until the value
  // falls below `size` restricts it to [0, size). Halves under four bits would shuffle unevenly.
  constexpr std::uint64_t kRounds = 8;
  const int half_bits = std::max(4, (static_cast<int>(std::bit_width(size - 1)) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half_bits) - 1;
  while (true) {
    std::uint64_t left = position >> half_bits;
    std::uint64_t right = position & mask;
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      const std::uint64_t next = left ^ (mix(seed ^ mix((round << 32) | right)) & mask);
      left = right;
      right = next;
    }
    position = (left << half_bits) | right;
    if (position < size) return position;
  }
}

std::uint64_t SampleOrder::steps_per_epoch() const {
  const std::uint64_t global_batch = batch_size * engines;
  return (samples + (drop_last ? 0 : global_batch - 1)) / global_batch;
}

std::uint64_t SampleOrder::samples_at(const Cursor& cursor) const {
  const std::uint64_t global_batch = batch_size * engines;
  return std::min(global_batch, samples - (cursor.step_in_epoch * global_batch));
}

std::uint32_t SampleOrder::engines_at(const Cursor& cursor) const {
  return static_cast<std::uint32_t>((samples_at(cursor) + batch_size - 1) / batch_size);
}

std::vector<std::uint64_t> SampleOrder::batch(const Cursor& cursor, std::uint32_t engine) const {
  const std::uint64_t begin = ((cursor.step_in_epoch * engines) + engine) * batch_size;
  const std::uint64_t end = std::min(begin + batch_size, samples);
  const std::uint64_t epoch_seed = derive_seed(seed, SeedUse::kOrder, cursor.epoch);
  std::vector<std::uint64_t> indices;
  for (std::uint64_t position = begin; position < end; ++position) {
    indices.push_back(shuffle ? permute(position, samples, epoch_seed) : position);
  }
  return indices;
}

Cursor SampleOrder::after(const Cursor& cursor) const {
  if (cursor.step_in_epoch + 1 == steps_per_epoch()) return {cursor.step + 1, cursor.epoch + 1, 0};
  return {cursor.step + 1, cursor.epoch, cursor.step_in_epoch + 1};
}

}  // namespace ripstop
