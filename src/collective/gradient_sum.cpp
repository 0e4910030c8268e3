#include "collective/gradient_sum.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "base/hash.h"
#include "kernels/tree_sum.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

constexpr std::size_t kAlignment = 64;

struct Summary {
  GradientForm form;
  std::uint64_t sparse_rows;
};

constexpr std::size_t summary_offset(std::size_t parameter) {
  return parameter * sizeof(Summary);
}

constexpr std::size_t align_up(std::size_t size) {
  return (size + kAlignment - 1) / kAlignment * kAlignment;
}

template <class T>
T read_at(std::span<const std::byte> bytes, std::size_t offset) {
  T value;
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

std::size_t elements_of(const Parameter& parameter) {
  return parameter.rows * parameter.row_size;
}

/// The first element of a slice and its length. Cuts fall on cache lines.
std::pair<std::size_t, std::size_t> slice_of(const Parameter& parameter, std::size_t index,
                                             std::size_t count) {
  const std::size_t size = elements_of(parameter);
  const auto cut = [&](std::size_t at) { return std::min(size, align_up(size * at / count)); };
  return {cut(index), cut(index + 1) - cut(index)};
}

bool rows_ascend(std::span<const std::int64_t> rows, const Parameter& parameter) {
  return rows.empty() || (rows.front() >= 0 && std::cmp_less(rows.back(), parameter.rows) &&
                          std::ranges::adjacent_find(rows, std::greater_equal{}) == rows.end());
}

/// Adds `next` to the last of `extents` if they touch.
void append(std::vector<Extent>& extents, Extent next) {
  if (next.size == 0) return;
  if (!extents.empty() && extents.back().offset + extents.back().size == next.offset) {
    extents.back().size += next.size;
  } else {
    extents.push_back(next);
  }
}

void check_rows(const Gradient& gradient, const Parameter& parameter) {
  if (!rows_ascend(gradient.rows, parameter)) {
    throw UsageError(
        fmt::format("the rows of a sparse gradient must ascend within [0, {})", parameter.rows));
  }
}

}  // namespace

/// All that is to be summed for one parameter.
class GradientLayout::Operands {
 public:
  explicit Operands(const Entry& entry) : entry_(entry) {}

  void add(const Term& term, GradientForm form, std::span<const std::int64_t> rows,
           const std::byte* marks = nullptr) {
    if (form == GradientForm::kAbsent) return;
    items_.push_back({term, form == GradientForm::kDense, rows, marks});
  }

  [[nodiscard]] GradientForm form() const {
    if (items_.empty()) return GradientForm::kAbsent;
    return std::ranges::any_of(items_, &Item::dense) ? GradientForm::kDense : GradientForm::kSparse;
  }

  [[nodiscard]] bool wholly_dense() const {
    return !items_.empty() && std::ranges::all_of(items_, &Item::dense);
  }

  /// The terms from element `begin` on. All must be dense.
  [[nodiscard]] std::vector<Term> terms_from(std::size_t begin) const {
    std::vector<Term> terms;
    terms.reserve(items_.size());
    for (const Item& item : items_) terms.push_back(advanced(entry_.kernels, item.term, begin));
    return terms;
  }

  /// All must be dense.
  [[nodiscard]] Blocks blocks() const {
    std::vector<MarkedTerm> terms;
    terms.reserve(items_.size());
    for (const Item& item : items_) terms.push_back({item.term, item.marks});
    return {entry_.kernels, std::move(terms), elements_of(entry_.parameter)};
  }

  /// The rows that have a term.
  [[nodiscard]] std::vector<std::int64_t> rows() const {
    std::vector<std::int64_t> all;
    if (form() == GradientForm::kDense) {
      all.resize(entry_.parameter.rows);
      std::iota(all.begin(), all.end(), 0);
      return all;
    }
    for (const Item& item : items_) {
      std::vector<std::int64_t> merged;
      std::ranges::set_union(all, item.rows, std::back_inserter(merged));
      all = std::move(merged);
    }
    return all;
  }

  /// Calls `action(row, terms)` for each of `rows`, which must be `rows()`.
  template <class Action>
  void for_each_row(std::span<const std::int64_t> rows, Action action) const {
    std::vector<std::size_t> used(items_.size());
    std::vector<Term> terms;
    for (const std::int64_t row : rows) {
      terms.clear();
      for (std::size_t i = 0; i < items_.size(); ++i) {
        const Item& item = items_[i];
        if (!item.dense && (used[i] == item.rows.size() || item.rows[used[i]] != row)) continue;
        // An engine's own sparse gradient is packed. A sum keeps each row in its place.
        const std::size_t position = item.term.weight ? used[i] : static_cast<std::size_t>(row);
        terms.push_back(advanced(entry_.kernels, item.term, position * entry_.parameter.row_size));
        ++used[i];
      }
      action(static_cast<std::size_t>(row), terms);
    }
  }

 private:
  struct Item {
    Term term;
    bool dense;
    std::span<const std::int64_t> rows;
    const std::byte* marks;
  };

  const Entry& entry_;
  std::vector<Item> items_;
};

GradientLayout::GradientLayout(std::span<const Parameter> parameters)
    : size_bytes_(align_up(summary_offset(parameters.size() + 1))) {
  for (const Parameter& parameter : parameters) {
    const Kernels kernels = kernels_for(parameter.dtype);
    const std::size_t data_size = align_up(elements_of(parameter) * kernels.sum_size);
    entries_.push_back({parameter, kernels, 0, size_bytes_, data_size});
    size_bytes_ += data_size;
    digest_ = mix(mix(mix(digest_ ^ static_cast<std::uint64_t>(parameter.dtype)) ^ parameter.rows) ^
                  parameter.row_size);
  }
  for (Entry& entry : entries_) {
    entry.rows_offset = size_bytes_;
    size_bytes_ += align_up(entry.parameter.rows * sizeof(std::int64_t));
  }
  for (Entry& entry : entries_) {
    entry.marks_offset = size_bytes_;
    size_bytes_ += align_up(blocks_in(elements_of(entry.parameter)));
  }
}

std::size_t GradientLayout::header_bytes() const {
  return summary_offset(entries_.size());
}

GradientLayout::Operands GradientLayout::operands(std::span<const PartialSum> sums,
                                                  std::size_t parameter) const {
  const Entry& entry = entries_.at(parameter);
  Operands operands(entry);
  for (const PartialSum& sum : sums) {
    const auto summary = read_at<Summary>(sum.bytes, summary_offset(parameter));
    const auto* rows = reinterpret_cast<const std::int64_t*>(sum.bytes.data() + entry.rows_offset);
    operands.add({sum.engine, sum.bytes.data() + entry.data_offset, std::nullopt}, summary.form,
                 {rows, summary.sparse_rows}, sum.bytes.data() + entry.marks_offset);
  }
  return operands;
}

void GradientLayout::clear_marks(const Entry& entry, std::span<std::byte> out) {
  std::ranges::fill(out.subspan(entry.marks_offset, blocks_in(elements_of(entry.parameter))),
                    std::byte{0});
}

void GradientLayout::write_sum(std::size_t parameter, const Operands& all,
                               std::span<std::byte> out) const {
  const Entry& entry = entries_[parameter];
  const std::size_t row_size = entry.parameter.row_size;
  Summary summary{all.form(), 0};
  std::byte* data = out.data() + entry.data_offset;
  if (all.wholly_dense()) {
    all.blocks().sum(data, out.data() + entry.marks_offset);
  } else {
    clear_marks(entry, out);
    const std::vector<std::int64_t> rows = all.rows();
    all.for_each_row(rows, [&](std::size_t row, std::span<const Term> terms) {
      tree_sum(entry.kernels, terms, row_size, data + (row * row_size * entry.kernels.sum_size));
    });
    if (summary.form == GradientForm::kSparse) {
      summary.sparse_rows = rows.size();
      std::ranges::copy(std::as_bytes(std::span(rows)), out.data() + entry.rows_offset);
    }
  }
  std::memcpy(&out[summary_offset(parameter)], &summary, sizeof summary);
}

void GradientLayout::fold(std::span<const PartialSum> earlier, const WeightedGradients& latest,
                          std::span<std::byte> out) const {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Gradient gradient = latest.weight != 0 ? latest.gradients[i] : Gradient{};
    fold(earlier, i, {latest.engine, latest.weight, gradient}, out);
  }
}

void GradientLayout::fold(std::span<const PartialSum> earlier, std::size_t parameter,
                          const WeightedGradient& latest, std::span<std::byte> out) const {
  Operands all = operands(earlier, parameter);
  if (const Gradient& gradient = latest.gradient; latest.weight != 0) {
    check_rows(gradient, entries_[parameter].parameter);
    all.add({latest.engine, static_cast<const std::byte*>(gradient.data), latest.weight},
            gradient.form, gradient.rows);
  }
  write_sum(parameter, all, out);
}

void GradientLayout::reduce_slice(std::span<const PartialSum> sums, std::uint32_t index,
                                  std::uint32_t count, std::span<std::byte> out) const {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    const Operands all = operands(sums, i);
    if (!all.wholly_dense()) continue;
    clear_marks(entry, out);
    const auto [begin, length] = slice_of(entry.parameter, index, count);
    tree_sum(entry.kernels, all.terms_from(begin), length,
             out.data() + entry.data_offset + (begin * entry.kernels.sum_size));
  }
}

GradientForm GradientLayout::form(std::span<const PartialSum> sums, std::size_t parameter) const {
  return operands(sums, parameter).form();
}

std::optional<Blocks> GradientLayout::blocks(std::span<const PartialSum> sums,
                                             std::size_t parameter) const {
  const Operands all = operands(sums, parameter);
  return all.wholly_dense() ? std::optional(all.blocks()) : std::nullopt;
}

std::vector<std::int64_t> GradientLayout::rows(std::span<const PartialSum> sums,
                                               std::size_t parameter) const {
  return operands(sums, parameter).rows();
}

void GradientLayout::mean(std::span<const PartialSum> sums,
                          std::span<const std::span<const std::byte>> slices, std::size_t parameter,
                          double divisor, void* out) const {
  const Operands all = operands(sums, parameter);
  const Entry& entry = entries_[parameter];
  auto* next = static_cast<std::byte*>(out);
  const auto write = [&](std::span<const Term> terms, std::size_t count) {
    tree_mean(entry.kernels, terms, count, divisor, next);
    next += count * entry.kernels.gradient_size;
  };
  if (!all.wholly_dense()) {
    all.for_each_row(all.rows(), [&](std::size_t /*row*/, std::span<const Term> terms) {
      write(terms, entry.parameter.row_size);
    });
  } else if (slices.empty()) {
    write(all.terms_from(0), elements_of(entry.parameter));
  } else {
    for (std::size_t index = 0; index < slices.size(); ++index) {
      const auto [begin, length] = slice_of(entry.parameter, index, slices.size());
      const std::size_t offset = entry.data_offset + (begin * entry.kernels.sum_size);
      const Term total{0, slices[index].data() + offset, std::nullopt};
      write({&total, 1}, length);
    }
  }
}

void GradientLayout::check_header(const PartialSum& sum) const {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const auto summary = read_at<Summary>(sum.bytes, summary_offset(i));
    const std::size_t most = summary.form == GradientForm::kSparse ? entries_[i].parameter.rows : 0;
    if (summary.form > GradientForm::kSparse || summary.sparse_rows > most) {
      throw FormatError("a sum has come with a damaged header");
    }
  }
}

std::vector<Extent> GradientLayout::part(std::span<const PartialSum> sums, std::uint32_t index,
                                         std::uint32_t count) const {
  std::vector<Extent> regular;
  std::size_t total = 0;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (!operands(sums, i).wholly_dense()) continue;
    append(regular, {entries_[i].data_offset, entries_[i].data_size});
    total += entries_[i].data_size;
  }
  const std::size_t begin = align_up(total * index / count);
  const std::size_t end = align_up(total * (index + 1) / count);
  std::vector<Extent> part;
  std::size_t passed = 0;
  for (const Extent& extent : regular) {
    const std::size_t from = std::clamp(begin, passed, passed + extent.size) - passed;
    const std::size_t to = std::clamp(end, passed, passed + extent.size) - passed;
    append(part, {extent.offset + from, to - from});
    passed += extent.size;
  }
  return part;
}

void GradientLayout::reduce_part(std::span<const PartialSum> sums, std::span<const Extent> part,
                                 std::span<std::byte> out) const {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    const Operands all = operands(sums, i);
    if (!all.wholly_dense()) {
      write_sum(i, all, out);
      continue;
    }
    clear_marks(entry, out);
    const Summary summary{GradientForm::kDense, 0};
    std::memcpy(&out[summary_offset(i)], &summary, sizeof summary);
    for (const Extent& extent : part) {
      const std::size_t from = std::max(extent.offset, entry.data_offset);
      const std::size_t to =
          std::min(extent.offset + extent.size, entry.data_offset + entry.data_size);
      if (from >= to) continue;
      const std::size_t size = entry.kernels.sum_size;
      tree_sum(entry.kernels, all.terms_from((from - entry.data_offset) / size), (to - from) / size,
               out.data() + from);
    }
  }
}

std::vector<Extent> GradientLayout::row_numbers(const PartialSum& sum) const {
  std::vector<Extent> extents;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const auto summary = read_at<Summary>(sum.bytes, summary_offset(i));
    append(extents, {entries_[i].rows_offset, summary.sparse_rows * sizeof(std::int64_t)});
  }
  return extents;
}

std::vector<Extent> GradientLayout::irregular(std::span<const PartialSum> sums,
                                              const PartialSum& sum) const {
  std::vector<Extent> extents;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    if (operands(sums, i).wholly_dense()) continue;
    const std::vector<std::int64_t> own = rows({&sum, 1}, i);
    if (!rows_ascend(own, entry.parameter)) throw FormatError("a sum has come with damaged rows");
    const std::size_t row_bytes = entry.parameter.row_size * entry.kernels.sum_size;
    for (const std::int64_t row : own) {
      append(extents, {entry.data_offset + (static_cast<std::size_t>(row) * row_bytes), row_bytes});
    }
  }
  return extents;
}

}  // namespace ripstop
