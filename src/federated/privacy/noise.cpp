#include "federated/privacy/noise.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "federated/tensor_file.h"
#include "net/identity.h"

namespace ripstop::federated {
namespace {

class SecretUniform {
 public:
  /// Above 0, and at most 1.
  double operator()() {
    if (used_ == words_.size()) {
      draw_secretly(std::as_writable_bytes(std::span(words_)));
      used_ = 0;
    }
    return static_cast<double>((words_.at(used_++) >> 11) + 1) * 0x1p-53;
  }

 private:
  std::array<std::uint64_t, 2048> words_{};
  std::size_t used_ = words_.size();
};

}  // namespace

/// One floating-point Gaussian leaves gaps among the results, which can give the number away. The
/// sum of four makes that search infeasible (Holohan and Braghin, ESORICS 2021).
void add_noise(std::span<double> numbers, double deviation) {
  SecretUniform uniform;
  const auto two_gaussians = [&] {  // By Box and Muller.
    const double radius = std::sqrt(-2 * std::log(uniform()));
    const double angle = 2 * std::numbers::pi * uniform();
    return (radius * std::cos(angle)) + (radius * std::sin(angle));
  };
  for (double& number : numbers) number += deviation * (two_gaussians() + two_gaussians()) / 2;
}

std::vector<std::uint64_t> draw_batch(std::uint64_t samples, double rate) {
  SecretUniform uniform;
  std::vector<std::uint64_t> indices;
  for (std::uint64_t index = 0; index < samples; ++index) {
    if (uniform() <= rate) indices.push_back(index);
  }
  return indices;
}

Blob clip_and_blur(const Blob& update, const Blob& model, const std::set<std::string>& parameters,
                   double clip, double sigma, const Spool& spool, const std::stop_token& stop) {
  const TensorFile trained(update);
  const TensorFile start(model);
  std::vector<std::byte> bytes;
  std::vector<double> change;
  std::vector<double> before;
  const auto read_change = [&](const TensorFile::Run& run, DType dtype) {
    if (!parameters.contains(run.name) || !is_fractional(dtype)) return false;
    trained.read(run, change, bytes);
    start.read(run, before, bytes);
    for (std::size_t i = 0; i < run.count; ++i) {
      change[i] = std::isfinite(before[i]) ? change[i] - before[i] : 0;
    }
    return true;
  };

  double squares = 0;
  start.for_each_run(stop, [&](const TensorFile::Run& run, DType dtype) {
    if (!read_change(run, dtype)) return;
    for (const double number : change) squares += number * number;
  });
  const double factor = std::min(1.0, clip / std::sqrt(squares));

  const TensorFile result(spool, start.entries());
  start.for_each_run(stop, [&](const TensorFile::Run& run, DType dtype) {
    if (!read_change(run, dtype)) {
      start.read(run, bytes);
      return result.write(run, bytes);
    }
    for (double& number : change) number = std::isfinite(squares) ? number * factor : 0;
    add_noise(change, sigma * clip);
    for (std::size_t i = 0; i < run.count; ++i) change[i] += before[i];
    result.write(run, change, bytes);
  });
  return result.blob();
}

}  // namespace ripstop::federated
