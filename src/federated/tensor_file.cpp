#include "federated/tensor_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>
#include <utility>

#include <fmt/format.h>

#include "base/file_system.h"
#include "checkpoint/safetensors.h"
#include "kernels/numbers.h"
#include "kernels/vectorise.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

DType number_type(DType dtype) {
  if (dtype == DType::kBool) return DType::kUInt8;
  return dtype == DType::kComplex64 ? DType::kFloat32 : dtype;
}

std::size_t number_bytes(DType dtype) {
  return size_of(number_type(dtype));
}

template <class Visit>
bool visit_number(DType dtype, Visit visit) {
  return visit_float(number_type(dtype), visit) || visit_integer(number_type(dtype), visit);
}

template <class Number>
Number nearest(double value) {
  if constexpr (std::is_integral_v<Number>) {
    using Limits = std::numeric_limits<Number>;
    if (value >= static_cast<double>(Limits::max())) return Limits::max();
    if (value <= static_cast<double>(Limits::min())) return Limits::min();
    return static_cast<Number>(std::nearbyint(value));
  } else {
    return static_cast<Number>(value);
  }
}

template <class Type>
void accumulate_loop(const typename Type::Storage* stored, double weight, double* sums,
                     std::size_t count) {
  for_each_element(count, [=](std::size_t i) {
    sums[i] += weight * static_cast<double>(Type::widen(stored[i]));
  });
}

template <class Type>
bool all_finite_loop(const typename Type::Storage* stored, std::size_t count) {
  int bad = 0;
#pragma omp simd reduction(| : bad)
  for (std::size_t i = 0; i < count; ++i) bad |= static_cast<int>(Type::widen(stored[i]) * 0 != 0);
  return bad == 0;
}

}  // namespace

void write_tensors(const std::filesystem::path& path, const Snapshot& snapshot) {
  const Fd file = open_file(path, O_WRONLY | O_CREAT | O_TRUNC);
  if (!SafetensorsWriter(snapshot).write(file)) {
    const std::string reason = errno_text();
    throw StorageError(fmt::format("cannot write {}: {}", path.string(), reason));
  }
}

bool is_numeric(DType dtype) {
  return visit_number(dtype, [](auto) {});
}

bool is_fractional(DType dtype) {
  return visit_float(number_type(dtype), [](auto) {});
}

void widen(DType dtype, std::span<const std::byte> bytes, std::span<double> numbers) {
  visit_number(dtype, [&]<class Type>(Type) {
    const auto* stored = reinterpret_cast<const Type::Storage*>(bytes.data());
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = static_cast<double>(Type::widen(stored[i]));
    }
  });
}

void accumulate(DType dtype, std::span<const std::byte> bytes, double weight,
                std::span<double> sums) {
  visit_number(dtype, [&]<class Type>(Type) {
    compiled_for<accumulate_loop<Type>>(supported_instruction_sets().back())(
        reinterpret_cast<const Type::Storage*>(bytes.data()), weight, sums.data(), sums.size());
  });
}

bool all_finite(DType dtype, std::span<const std::byte> bytes) {
  bool finite = true;
  visit_float(number_type(dtype), [&]<class Type>(Type) {
    finite = compiled_for<all_finite_loop<Type>>(supported_instruction_sets().back())(
        reinterpret_cast<const Type::Storage*>(bytes.data()), bytes.size() / number_bytes(dtype));
  });
  return finite;
}

void narrow(DType dtype, std::span<const double> numbers, std::span<std::byte> bytes) {
  visit_number(dtype, [&]<class Type>(Type) {
    auto* stored = reinterpret_cast<Type::Storage*>(bytes.data());
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      stored[i] = Type::narrow(nearest<typename Type::Sum>(numbers[i]));
    }
  });
}

TensorFile::TensorFile(Blob blob) : blob_(std::move(blob)), file_(open_blob(*blob_, O_RDONLY)) {
  read_header();
}

TensorFile::TensorFile(const Spool& spool, const Entries& entries) {
  Snapshot outline;
  for (const auto& [name, entry] : entries) {
    outline.tensors.push_back({name, entry.dtype, entry.shape});
  }
  const SafetensorsWriter layout(outline);
  blob_ = spool.create(layout.size_bytes());
  file_ = open_blob(*blob_, O_RDWR);
  write_at(file_, 0, bytes_of(layout.header()));
  read_header();
}

void TensorFile::read_header() {
  std::uint64_t header_bytes = 0;
  if (blob_->size >= sizeof header_bytes) {
    read_at(file_, 0, std::as_writable_bytes(std::span(&header_bytes, 1)));
  }
  if (header_bytes > kMostHeaderBytes) throw FormatError("it is not safetensors");
  // Only the header's pages are touched, so only they count as this process's memory.
  const Mapping whole(file_, Mapping::Access::kRead);
  Snapshot snapshot = read_safetensors(whole.bytes());
  for (const Tensor& tensor : snapshot.tensors) {
    const auto offset = static_cast<std::uint64_t>(tensor.bytes().data() - whole.bytes().data());
    entries_[tensor.name] = {tensor.dtype, tensor.shape, offset,
                             tensor.bytes().size() / number_bytes(tensor.dtype)};
  }
  fields_ = std::move(snapshot.fields);
}

std::string TensorFile::field(const std::string& name) const {
  const auto found = std::ranges::find(fields_, name, &Field::name);
  return found == fields_.end() ? "" : found->value;
}

void TensorFile::for_each_run(const std::stop_token& stop,
                              const std::function<void(const Run&, DType)>& take,
                              std::uint64_t length) const {
  for (const auto& [name, entry] : entries_) {
    for (std::uint64_t at = 0; at < entry.numbers; at += length) {
      if (stop.stop_requested()) throw Error("the work was stopped");
      take({name, at, std::min(length, entry.numbers - at)}, entry.dtype);
    }
  }
}

void TensorFile::read(const Run& run, std::vector<std::byte>& bytes) const {
  const Entry& entry = entries_.at(run.name);
  bytes.resize(run.count * number_bytes(entry.dtype));
  read_at(file_, entry.offset + (run.first * number_bytes(entry.dtype)), bytes);
}

void TensorFile::read(const Run& run, std::vector<double>& numbers,
                      std::vector<std::byte>& bytes) const {
  read(run, bytes);
  numbers.resize(run.count);
  widen(entries_.at(run.name).dtype, bytes, numbers);
}

void TensorFile::write(const Run& run, std::span<const std::byte> bytes) const {
  const Entry& entry = entries_.at(run.name);
  write_at(file_, entry.offset + (run.first * number_bytes(entry.dtype)), bytes);
}

void TensorFile::write(const Run& run, std::span<const double> numbers,
                       std::vector<std::byte>& bytes) const {
  const DType dtype = entries_.at(run.name).dtype;
  bytes.resize(run.count * number_bytes(dtype));
  narrow(dtype, numbers, bytes);
  write(run, bytes);
}

}  // namespace ripstop::federated
