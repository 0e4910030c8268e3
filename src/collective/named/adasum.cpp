#include "collective/named/adasum.h"

#include <vector>

#include "kernels/numbers.h"

namespace ripstop::named {
namespace {

struct Products {
  double ab = 0;
  double aa = 0;
  double bb = 0;
};

template <class Type>
std::span<typename Type::Storage> elements(Output bytes) {
  using Storage = Type::Storage;
  return {reinterpret_cast<Storage*>(bytes.data()), bytes.size() / sizeof(Storage)};
}

template <class Type>
Products products_of(Output left, Output right) {
  const auto first = elements<Type>(left);
  const auto second = elements<Type>(right);
  Products sums;
  for (std::size_t i = 0; i < first.size(); ++i) {
    const double a = Type::widen(first[i]);
    const double b = Type::widen(second[i]);
    sums = {sums.ab + (a * b), sums.aa + (a * a), sums.bb + (b * b)};
  }
  return sums;
}

template <class Type>
void combine_into_left(Output left, Output right, const Products& whole) {
  const auto weight = [&](double norm) { return norm > 0 ? 1 - (whole.ab / (2 * norm)) : 1; };
  const double of_a = weight(whole.aa);
  const double of_b = weight(whole.bb);
  const auto a = elements<Type>(left);
  const auto b = elements<Type>(right);
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double sum = (of_a * Type::widen(a[i])) + (of_b * Type::widen(b[i]));
    a[i] = Type::narrow(static_cast<Type::Sum>(sum));
  }
}

/// Leaves the result in the first of `terms`, which are this rank's slice of each rank's vector.
template <class Type>
void climb(Team& team, const std::vector<Output>& terms) {
  for (std::size_t gap = 1; gap < terms.size(); gap *= 2) {
    std::vector<Products> pairs;
    for (std::size_t left = 0; left + gap < terms.size(); left += 2 * gap) {
      pairs.push_back(products_of<Type>(terms[left], terms[left + gap]));
    }
    const Output sums = std::as_writable_bytes(std::span(pairs));
    team.all_reduce(sums, sums, DType::kFloat64, ReduceOp::kSum);
    for (std::size_t pair = 0; pair < pairs.size(); ++pair) {
      combine_into_left<Type>(terms[2 * gap * pair], terms[(2 * gap * pair) + gap], pairs[pair]);
    }
  }
}

}  // namespace

void adasum(Team& team, DType dtype, Output data) {
  const std::vector<Output> slices = shares_of(data, size_of(dtype), team.size());
  const std::size_t slice_bytes = slices[team.rank()].size();
  std::vector<std::byte> memory(slice_bytes * team.size());
  const std::vector<Output> terms = shares_of(Output(memory), slice_bytes, team.size());
  team.all_to_all(std::vector<Input>(slices.begin(), slices.end()), terms);
  visit_float(dtype, [&]<class Type>(Type) { climb<Type>(team, terms); });
  team.all_to_all(std::vector<Input>(team.size(), terms.front()), slices);
}

}  // namespace ripstop::named
