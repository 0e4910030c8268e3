// The randomness of differential privacy. It is OpenSSL's, so no seed can repeat it.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "federated/spool.h"

namespace ripstop::federated {

/// Adds Gaussian noise to each number.
void add_noise(std::span<double> numbers, double deviation);

/// The indices of a batch that has each sample with the probability `rate`.
std::vector<std::uint64_t> draw_batch(std::uint64_t samples, double rate);

/// `model`, plus the change of `parameters` in `update` cut to the norm `clip`, plus noise of
/// `sigma` times that. All other tensors are the model's. A change that is not finite counts
/// as none. The update must have passed `form_fault_in`.
Blob clip_and_blur(const Blob& update, const Blob& model, const std::set<std::string>& parameters,
                   double clip, double sigma, const Spool& spool, const std::stop_token& stop = {});

}  // namespace ripstop::federated
