// A safetensors file, read and written a run of elements at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "federated/spool.h"
#include "ripstop/state.h"

namespace ripstop::federated {

/// Throws StorageError.
void write_tensors(const std::filesystem::path& path, const Snapshot& snapshot);

/// Whether tensors of this type can be read as numbers. A complex one counts as two.
bool is_numeric(DType dtype);
/// Whether those are floating-point numbers.
bool is_fractional(DType dtype);
void widen(DType dtype, std::span<const std::byte> bytes, std::span<double> numbers);
/// Adds them to `sums`, times `weight`.
void accumulate(DType dtype, std::span<const std::byte> bytes, double weight,
                std::span<double> sums);
bool all_finite(DType dtype, std::span<const std::byte> bytes);
/// Rounds to the nearest value of the type.
void narrow(DType dtype, std::span<const double> numbers, std::span<std::byte> bytes);

class TensorFile {
 public:
  static constexpr std::uint64_t kMostHeaderBytes = std::uint64_t{16} << 20;
  static constexpr std::uint64_t kRunNumbers = 16384;

  struct Entry {
    DType dtype = DType::kFloat32;
    std::vector<std::int64_t> shape;
    std::uint64_t offset = 0;
    std::uint64_t numbers = 0;
  };
  using Entries = std::map<std::string, Entry>;

  /// Some of one tensor's numbers.
  struct Run {
    const std::string& name;
    std::uint64_t first;
    std::size_t count;
  };

  /// Throws FormatError or StorageError.
  explicit TensorFile(Blob blob);
  /// A new file of zeros with the types and shapes of `entries`, for writing.
  TensorFile(const Spool& spool, const Entries& entries);

  [[nodiscard]] const Blob& blob() const { return blob_; }
  [[nodiscard]] const Entries& entries() const { return entries_; }
  /// Of the metadata. Empty if there is no such field.
  [[nodiscard]] std::string field(const std::string& name) const;

  /// In the order of the names. Throws Error when it is stopped.
  void for_each_run(const std::stop_token& stop, const std::function<void(const Run&, DType)>& take,
                    std::uint64_t length = kRunNumbers) const;

  // Each resizes what it fills.
  void read(const Run& run, std::vector<std::byte>& bytes) const;
  void read(const Run& run, std::vector<double>& numbers, std::vector<std::byte>& bytes) const;
  void write(const Run& run, std::span<const std::byte> bytes) const;
  void write(const Run& run, std::span<const double> numbers, std::vector<std::byte>& bytes) const;

 private:
  void read_header();

  Blob blob_;
  Fd file_;
  Entries entries_;
  std::vector<Field> fields_;
};

}  // namespace ripstop::federated
