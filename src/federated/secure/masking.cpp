#include "federated/secure/masking.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include <fmt/format.h>

#include "federated/tensor_file.h"
#include "kernels/vectorise.h"
#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

using Words = std::vector<std::uint64_t>;

constexpr std::uint64_t kLeadingWords = 2;
constexpr std::uint64_t kWordBytes = sizeof(std::uint64_t);

struct OutOfRange : UsageError {
  using UsageError::UsageError;
};

double scale_of(DType dtype) {
  return is_fractional(dtype) ? std::uint64_t{1} << kFractionBits : 1;
}

/// Below this, a word of each of them adds up to less than 2^63, even after rounding.
double most_word(std::uint64_t nodes) {
  return (0x1p63 - 0x1p13) / static_cast<double>(nodes);
}

std::uint64_t upload_bytes(const TensorFile& model) {
  std::uint64_t words = kLeadingWords;
  for (const auto& [name, entry] : model.entries()) words += entry.numbers;
  return words * kWordBytes;
}

/// Turns `numbers` into their scaled and rounded changes, and returns whether all are in range.
bool scale_changes(double* numbers, const double* before, std::size_t count, double factor,
                   double limit) {
  int bad = 0;
#pragma omp simd reduction(| : bad)
  for (std::size_t i = 0; i < count; ++i) {
    // An infinity that has stayed is no change.
    const double scaled = std::nearbyint((numbers[i] - before[i]) * factor);
    numbers[i] = numbers[i] == before[i] ? 0 : scaled;
    bad |= static_cast<int>(!(std::abs(numbers[i]) < limit));
  }
  return bad == 0;
}

/// Gives `take` each run as whole numbers. Throws OutOfRange.
void encode(const Summand& summand, const std::stop_token& stop,
            const std::function<void(std::span<const double>)>& take) {
  const TensorFile update(summand.update);
  const TensorFile model(summand.model);
  std::vector<std::byte> bytes;
  std::vector<std::byte> bytes_before;
  std::vector<double> numbers;
  std::vector<double> before;
  model.for_each_run(stop, [&](const TensorFile::Run& run, DType dtype) {
    update.read(run, numbers, bytes);
    model.read(run, before, bytes_before);
    if (!is_numeric(dtype) && bytes != bytes_before) {
      throw OutOfRange(
          fmt::format("changes {}, whose type {} cannot be averaged", run.name, name_of(dtype)));
    }
    if (!is_numeric(dtype)) before = numbers;
    const double factor = static_cast<double>(summand.weight) * scale_of(dtype);
    if (!compiled_for<scale_changes>(supported_instruction_sets().back())(
            numbers.data(), before.data(), run.count, factor, most_word(summand.nodes))) {
      throw OutOfRange(fmt::format(
          "changes {} by too much for secure aggregation: with {} nodes, a change times the node's "
          "samples must stay below {:.3g}",
          run.name, summand.nodes, most_word(summand.nodes) / scale_of(dtype)));
    }
    take(numbers);
  });
}

/// Reads the uploads side by side, and gives their unmasked sum.
class SumReader {
 public:
  SumReader(const std::vector<Blob>& uploads, const Masks& masks) : masks_(masks) {
    for (const Blob& upload : uploads) files_.push_back(open_blob(*upload, O_RDONLY));
  }

  const Words& next(std::size_t count) {
    sums_.assign(count, 0);
    own_.resize(count);
    for (const Fd& file : files_) {
      read_at(file, done_ * kWordBytes, std::as_writable_bytes(std::span(own_)));
      for (std::size_t i = 0; i < count; ++i) sums_[i] += own_[i];
    }
    apply_masks(masks_, done_, sums_);
    done_ += count;
    return sums_;
  }

 private:
  const Masks& masks_;
  std::vector<Fd> files_;
  std::uint64_t done_ = 0;
  Words own_;
  Words sums_;
};

}  // namespace

std::optional<std::string> range_fault_in(const Summand& summand) {
  try {
    encode(summand, {}, [](std::span<const double>) {});
    return std::nullopt;
  } catch (const OutOfRange& error) {
    return error.what();
  }
}

Blob mask(const Summand& summand, const Masks& masks, const Spool& spool,
          const std::stop_token& stop) {
  Blob upload = spool.create(upload_bytes(TensorFile(summand.model)));
  const Fd file = open_blob(*upload, O_WRONLY);
  std::uint64_t done = 0;
  Words words;
  const auto append = [&](std::span<const double> numbers) {
    words.resize(numbers.size());
    std::ranges::transform(numbers, words.begin(),
                           [](double number) { return static_cast<std::int64_t>(number); });
    apply_masks(masks, done, words);
    write_at(file, done * kWordBytes, std::as_bytes(std::span(words)));
    done += words.size();
  };
  append(std::array<double, kLeadingWords>{1, static_cast<double>(summand.weight)});
  encode(summand, stop, append);
  return upload;
}

Blob unmask(const std::vector<Blob>& uploads, const Masks& masks, const Blob& model,
            const Spool& spool, const std::stop_token& stop) {
  const TensorFile before(model);
  if (std::ranges::any_of(uploads, [size = upload_bytes(before)](const Blob& upload) {
        return upload->size != size;
      })) {
    throw FormatError("a masked update has the wrong size");
  }
  SumReader reader(uploads, masks);
  const Words leading = reader.next(kLeadingWords);
  if (leading[0] != uploads.size() || static_cast<std::int64_t>(leading[1]) <= 0) {
    throw FormatError("the masks do not cancel, so a node has sent a wrong share or upload");
  }
  const TensorFile mean(spool, before.entries());
  std::vector<std::byte> bytes;
  std::vector<double> numbers;
  before.for_each_run(stop, [&](const TensorFile::Run& run, DType dtype) {
    const Words& sums = reader.next(run.count);
    before.read(run, numbers, bytes);
    if (std::ranges::all_of(sums, std::logical_not())) return mean.write(run, bytes);
    const double divisor = static_cast<double>(leading[1]) * scale_of(dtype);
    for (std::size_t i = 0; i < run.count; ++i) {
      numbers[i] += static_cast<double>(static_cast<std::int64_t>(sums[i])) / divisor;
    }
    mean.write(run, numbers, bytes);
  });
  return mean.blob();
}

}  // namespace ripstop::federated
