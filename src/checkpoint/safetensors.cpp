#include "checkpoint/safetensors.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#include <fmt/format.h>

#include "base/fd.h"
#include "base/json.h"
#include "base/resources.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

using HeaderSize = std::uint64_t;
constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kMostDimensions = 64;
constexpr std::string_view kMetadata = "__metadata__";

void insert_once(json::object& object, std::string_view name, json::value value) {
  if (!object.emplace(name, std::move(value)).second) {
    throw UsageError(fmt::format("two parts of the state are named {}. Rename one.", name));
  }
}

void check_dimensions(std::string_view name, std::size_t count) {
  if (count <= kMostDimensions) return;
  throw FormatError(fmt::format("tensor {} has {} dimensions, and the limit is {}", name, count,
                                kMostDimensions));
}

/// Tensors that shared bytes would make a copy of the file any number of times as large.
void check_disjoint(const std::vector<Tensor>& tensors) {
  std::vector<std::pair<const std::byte*, const Tensor*>> places;
  for (const Tensor& tensor : tensors) {
    if (!tensor.bytes().empty()) places.emplace_back(tensor.bytes().data(), &tensor);
  }
  std::ranges::sort(places);
  for (std::size_t i = 1; i < places.size(); ++i) {
    const auto [begin, earlier] = places[i - 1];
    if (begin + earlier->bytes().size() <= places[i].first) continue;
    throw FormatError(
        fmt::format("the tensors {} and {} overlap", earlier->name, places[i].second->name));
  }
}

/// A state that could not be read again must fail while its job still runs.
void check_readable(const Snapshot& snapshot, std::string_view header) try {
  for (const Tensor& tensor : snapshot.tensors) check_dimensions(tensor.name, tensor.shape.size());
  check_json_size(header);
} catch (const FormatError& error) {
  throw UsageError(fmt::format(
      "cannot store the state: {}. Keep its data in fewer and flatter tensors.", error.what()));
}

Tensor read_tensor(std::string_view name, const json::value& entry,
                   std::span<const std::byte> data) {
  Tensor tensor{std::string(name), dtype_named(string_of(member(entry, "dtype"))), {}, data.data()};
  const json::array& shape = array_of(member(entry, "shape"));
  check_dimensions(name, shape.size());
  for (const json::value& extent : shape) {
    tensor.shape.push_back(static_cast<std::int64_t>(count_of(extent)));
  }
  const json::array& offsets = array_of(member(entry, "data_offsets"));
  if (offsets.size() != 2) throw FormatError(fmt::format("tensor {} needs two offsets", name));
  const std::uint64_t begin = count_of(offsets[0]);
  const std::uint64_t end = count_of(offsets[1]);
  if (begin > end || end > data.size() || end - begin != tensor.bytes().size()) {
    throw FormatError(
        fmt::format("the offsets of tensor {} fit neither its shape nor the file", name));
  }
  tensor.data = data.data() + begin;
  return tensor;
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(const Snapshot& snapshot) {
  json::object metadata;
  for (const Field& field : snapshot.fields)
    insert_once(metadata, field.name, json::string(field.value));
  json::object header;
  header[kMetadata] = std::move(metadata);
  for (const Tensor& tensor : snapshot.tensors) {
    insert_once(header, tensor.name,
                json::object{{"dtype", name_of(tensor.dtype)},
                             {"shape", json::array(tensor.shape.begin(), tensor.shape.end())}});
    order_.push_back(&tensor);
  }
  // The format allows no gaps. This order aligns every tensor for its type all the same, and most
  // to a cache line, so that they can be used where they lie.
  std::ranges::stable_sort(order_, std::greater{}, [](const Tensor* tensor) {
    return tensor->bytes().size() % kLineBytes == 0 ? kLineBytes : size_of(tensor->dtype);
  });
  std::size_t offset = 0;
  for (const Tensor* tensor : order_) {
    const std::size_t end = offset + tensor->bytes().size();
    header[tensor->name].get_object()["data_offsets"] = json::array{offset, end};
    offset = end;
  }
  header_ = to_text(header);
  const std::size_t used = sizeof(HeaderSize) + header_.size();
  header_.append((kLineBytes - (used % kLineBytes)) % kLineBytes, ' ');
  check_readable(snapshot, header_);
  const HeaderSize header_size = header_.size();
  header_.insert(0, text_of(std::as_bytes(std::span(&header_size, 1))));
  size_bytes_ = header_.size() + offset;
}

void SafetensorsWriter::write(std::span<std::byte> out) const {
  std::byte* next = out.data();
  std::vector<Copy> copies;
  const auto append = [&](std::span<const std::byte> bytes) {
    copies.push_back({bytes, next});
    next += bytes.size();
  };
  append(bytes_of(header_));
  for (const Tensor* tensor : order_) append(tensor->bytes());
  copy_all(copies);
}

bool SafetensorsWriter::write(const Fd& file) const {
  const auto append = [&](std::span<const std::byte> bytes) {
    return write_fully(file, bytes) == bytes.size();
  };
  return append(bytes_of(header_)) && std::ranges::all_of(order_, append, &Tensor::bytes);
}

Snapshot read_safetensors(std::span<const std::byte> bytes) {
  HeaderSize header_size = 0;
  if (bytes.size() < sizeof header_size) throw FormatError("the file is too short for safetensors");
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  bytes = bytes.subspan(sizeof header_size);
  if (header_size > bytes.size()) throw FormatError("the safetensors header is cut off");

  Snapshot snapshot;
  for (const auto& entry : parse_object(text_of(bytes.first(header_size)))) {
    if (entry.key() != kMetadata) {
      snapshot.tensors.push_back(
          read_tensor(entry.key(), entry.value(), bytes.subspan(header_size)));
      continue;
    }
    for (const auto& field : object_of(entry.value())) {
      snapshot.fields.push_back({std::string(field.key()), string_of(field.value())});
    }
  }
  check_disjoint(snapshot.tensors);
  return snapshot;
}

}  // namespace ripstop
