#include "worker/gathered.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ripstop/errors.h"

namespace ripstop {

void Gathered::append(std::span<const Tensor> tensors) {
  if (tensors.empty()) return;  // An empty shard.
  if (tensors_.empty()) {
    for (Tensor tensor : tensors) {
      if (tensor.shape.empty()) {
        throw UsageError(fmt::format("cannot gather {}: it is a scalar. Return one row per sample.",
                                     tensor.name));
      }
      tensor.shape.front() = 0;
      tensors_.push_back(std::move(tensor));
    }
    storage_.resize(tensors.size());
  }
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    Tensor& whole = tensors_[i];
    const auto part = std::ranges::find(tensors, whole.name, &Tensor::name);
    if (part == tensors.end() || tensors.size() != tensors_.size()) {
      throw UsageError("cannot gather: the batches do not all return the same names.");
    }
    if (part->dtype != whole.dtype || part->shape.size() != whole.shape.size() ||
        !std::equal(whole.shape.begin() + 1, whole.shape.end(), part->shape.begin() + 1)) {
      throw UsageError(fmt::format(
          "cannot gather {}: one batch gives {} [{}] and earlier ones {} [{}]. Pad them to one "
          "shape per sample.",
          whole.name, name_of(part->dtype), fmt::join(part->shape, ", "), name_of(whole.dtype),
          fmt::join(whole.shape, ", ")));
    }
    const auto bytes = part->bytes();
    storage_[i].insert(storage_[i].end(), bytes.begin(), bytes.end());
    whole.shape[0] += part->shape[0];
    whole.data = storage_[i].data();
  }
}

}  // namespace ripstop
