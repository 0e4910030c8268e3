#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "federated/spool.h"
#include "federated/tensor_file.h"

namespace ripstop::federated {

/// The most that an update of this model may have: its size, and some more for the header.
inline std::uint64_t most_update_bytes(const File& model) {
  return model.size + (std::uint64_t{1} << 20);
}

/// What is wrong with `update`, as in "has NaN in fc.weight". An infinity is allowed only where the
/// model has the same, as in a mask. Throws StorageError.
std::optional<std::string> fault_in(const Blob& update, const Blob& model);
/// The same for its names, types and shapes alone. Throws FormatError too.
std::optional<std::string> form_fault_in(const Blob& update, const Blob& model);

// The words for a node whose update has that fault, and for a round that too many nodes failed.
std::string rejection(const std::string& fault);
std::string shortfall(std::uint64_t least, std::uint64_t asked, std::uint64_t failed);

/// For SCAFFOLD: by parameter, the sum of the learning rates of the node's steps. Throws
/// FormatError.
std::map<std::string, double> reach_of(const TensorFile& update);

}  // namespace ripstop::federated
