#include "collective/gradient_sum.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <list>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "plan/placement.h"
#include "reference_sum.h"
#include "ripstop/errors.h"

namespace ripstop {
namespace {

using enum GradientForm;

constexpr Parameter kTable{DType::kFloat32, 23, 9};
constexpr double kDivisor = 13;

/// One engine's gradient, or the mean of all, for `kTable`.
struct Rows {
  GradientForm form = kAbsent;
  std::vector<std::int64_t> rows;  ///< All of them if dense.
  std::vector<float> values;
  double weight = 0;
};

Rows random_rows(GradientForm form, std::mt19937& random) {
  Rows result{.form = form, .weight = static_cast<double>(1 + (random() % 5))};
  for (std::int64_t row = 0; std::cmp_less(row, kTable.rows); ++row) {
    if (form == kDense || (form == kSparse && random() % 4 == 0)) result.rows.push_back(row);
  }
  result.values = scattered_values<float>(result.rows.size() * kTable.row_size, random);
  return result;
}

Rows reference_mean(const std::vector<Rows>& engines) {
  Rows mean;
  for (const Rows& engine : engines) {
    if (engine.weight != 0 && engine.form != kAbsent && mean.form != kDense)
      mean.form = engine.form;
  }
  for (std::size_t i = 0; i < kTable.rows * kTable.row_size; ++i) {
    const auto row = static_cast<std::int64_t>(i / kTable.row_size);
    const std::size_t column = i % kTable.row_size;
    std::vector<std::optional<float>> leaves;
    for (const Rows& engine : engines) {
      const auto found = std::ranges::find(engine.rows, row);
      leaves.emplace_back();
      if (engine.weight == 0 || found == engine.rows.end()) continue;
      leaves.back() = static_cast<float>(engine.weight) *
                      engine.values[((found - engine.rows.begin()) * kTable.row_size) + column];
    }
    if (const auto sum = reference_sum(leaves)) {
      if (column == 0) mean.rows.push_back(row);
      mean.values.push_back(*sum / static_cast<float>(kDivisor));
    }
  }
  return mean;
}

/// A step's exchange, for a model in which `kTable` follows an unused and an empty parameter.
class Exchange {
 public:
  Exchange(const std::vector<Rows>& engines, std::uint32_t workers) {
    const auto count = static_cast<std::uint32_t>(engines.size());
    for (std::uint32_t rank = 0; rank < workers; ++rank) {
      for (const EngineRange subtree : subtrees_of(share_of({0, count}, rank, workers), count)) {
        sums_.push_back(sum_subtree(engines, subtree));
      }
    }
    for (const PartialSum& sum : sums_) layout_.check_header(sum);
  }

  Rows mean(std::uint32_t slice_count) {
    std::vector<std::span<const std::byte>> slices;
    for (std::uint32_t index = 0; index < slice_count; ++index) {
      const std::span<std::byte> slice = dirty_buffer();
      layout_.reduce_slice(sums_, index, slice_count, slice);
      slices.emplace_back(slice);
    }
    EXPECT_EQ(layout_.form(sums_, 0), kAbsent);
    Rows result{layout_.form(sums_, 2), layout_.rows(sums_, 2)};
    result.values.resize(result.rows.size() * kTable.row_size);
    layout_.mean(sums_, slices, 2, kDivisor, result.values.data());
    return result;
  }

 private:
  /// Workers reuse their buffers, so no sum may count on zeros.
  std::span<std::byte> dirty_buffer() {
    return buffers_.emplace_back(layout_.size_bytes(), std::byte{0xff});
  }

  /// Folds each engine, in place, into the sums of the subtrees that it completes.
  PartialSum sum_subtree(const std::vector<Rows>& engines, EngineRange subtree) {
    std::vector<PartialSum> stack;
    std::vector<std::span<std::byte>> outputs;
    for (std::uint32_t e = subtree.begin; e < subtree.end; ++e) {
      const Rows& own = engines[e];
      const std::array gradients{
          Gradient{}, Gradient{kDense},
          Gradient{own.form, own.values.data(),
                   std::span(own.rows).first(own.form == kSparse ? own.rows.size() : 0)}};
      const std::size_t depth =
          e + 1 == subtree.end ? 0 : stack.size() - std::countr_one(e - subtree.begin);
      if (depth == outputs.size()) outputs.push_back(dirty_buffer());
      layout_.fold(std::span(stack).subspan(depth), {e, own.weight, gradients}, outputs[depth]);
      if (depth == stack.size()) stack.push_back({e, outputs[depth]});
      stack.resize(depth + 1);
    }
    return stack.front();
  }

  GradientLayout layout_{
      std::array{Parameter{DType::kFloat64, 1, 3}, Parameter{DType::kFloat16, 1, 0}, kTable}};
  std::list<std::vector<std::byte>> buffers_;
  std::vector<PartialSum> sums_;
};

void expect_reference_on_any_workers(const std::vector<Rows>& engines) {
  const Rows expected = reference_mean(engines);
  for (const std::uint32_t workers : {1, 2, 3, 5, 13}) {
    Exchange exchange(engines, workers);
    for (const std::uint32_t slices : {0U, workers}) {
      SCOPED_TRACE(testing::Message() << engines.size() << " engines, " << workers << " workers, "
                                      << slices << " slices");
      const Rows mean = exchange.mean(slices);
      ASSERT_EQ(mean.form, expected.form);
      ASSERT_EQ(mean.rows, expected.rows);
      ASSERT_EQ(mean.values, expected.values);
    }
  }
}

void check_random_steps(const std::vector<GradientForm>& forms) {
  std::mt19937 random(1);
  for (const std::size_t count : {1, 2, 3, 4, 5, 7, 8, 12, 13, 100}) {
    std::vector<Rows> engines(count);
    for (Rows& engine : engines) engine = random_rows(forms[random() % forms.size()], random);
    expect_reference_on_any_workers(engines);
  }
}

TEST(GradientSum, DenseGradientsEqualTheReference) {
  check_random_steps({kDense});
}

TEST(GradientSum, SparseGradientsStaySparse) {
  check_random_steps({kSparse, kSparse, kAbsent});
}

TEST(GradientSum, OneDenseGradientMakesTheSumDense) {
  check_random_steps({kDense, kSparse, kSparse, kAbsent});
}

TEST(GradientSum, AParameterMayBeUnusedInSomeEnginesOrInAll) {
  check_random_steps({kDense, kAbsent});
  check_random_steps({kAbsent});
}

TEST(GradientSum, ASparseGradientMayHaveNoRows) {
  expect_reference_on_any_workers({3, {.form = kSparse, .weight = 1}});
}

TEST(GradientSum, EnginesOfWeightZeroAreLeftOutEvenIfNan) {
  std::mt19937 random(1);
  std::vector<Rows> engines(4);
  for (Rows& engine : engines) engine = random_rows(kDense, random);
  for (Rows& engine : engines) {
    engine.weight = 0;
    std::ranges::fill(engine.values, std::numeric_limits<float>::quiet_NaN());
    expect_reference_on_any_workers(engines);
  }
  EXPECT_EQ(Exchange(engines, 2).mean(0).form, kAbsent);
}

TEST(GradientSum, RejectsSparseRowsOutOfOrderOrRange) {
  for (const auto& rows : {std::vector<std::int64_t>{2, 1}, {1, 1}, {-1, 0}, {0, 23}}) {
    const Rows engine{kSparse, rows, std::vector<float>(2 * kTable.row_size), 1};
    EXPECT_THROW(Exchange({engine}, 1), UsageError);
  }
}

TEST(GradientSum, TellsOtherParametersOfTheSameSizeApart) {
  const GradientLayout ours(std::array{kTable});
  const GradientLayout theirs(std::array{Parameter{DType::kBFloat16, 23, 9}});
  std::vector<std::byte> buffer(ours.size_bytes());
  ASSERT_EQ(theirs.size_bytes(), buffer.size());
  EXPECT_NE(theirs.digest(), ours.digest());
  std::ranges::fill(buffer, std::byte{0xff});
  EXPECT_THROW(ours.check_header({0, buffer}), FormatError);
}

}  // namespace
}  // namespace ripstop
