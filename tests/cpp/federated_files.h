// Small models as files, for the tests of federated learning.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "federated/tensor_file.h"

namespace ripstop::federated {

template <class T>
Tensor vector_tensor(const std::string& name, DType dtype, const std::vector<T>& values) {
  return {name, dtype, {static_cast<std::int64_t>(values.size())}, values.data()};
}

inline Blob file_of(const Spool& spool, const std::vector<Tensor>& tensors) {
  const std::filesystem::path path = spool.new_path();
  write_tensors(path, {tensors});
  return Spool::adopt(path);
}

inline Blob weights_file(const Spool& spool, const std::vector<float>& weights) {
  return file_of(spool, {vector_tensor("w", DType::kFloat32, weights)});
}

template <class T = float>
std::vector<T> values_in(const Blob& blob, const std::string& name = "w") {
  const TensorFile file(blob);
  std::vector<std::byte> bytes;
  file.read({name, 0, file.entries().at(name).numbers}, bytes);
  const auto* first = reinterpret_cast<const T*>(bytes.data());
  return {first, first + (bytes.size() / sizeof(T))};
}

}  // namespace ripstop::federated
