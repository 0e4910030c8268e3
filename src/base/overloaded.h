#pragma once

#include <variant>

namespace ripstop {

/// Joins lambdas into one visitor for std::visit.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};

template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

template <class... Kinds, class Variant>
bool is_any(const Variant& variant) {
  return (std::holds_alternative<Kinds>(variant) || ...);
}

}  // namespace ripstop
