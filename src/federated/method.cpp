#include "federated/method.h"

#include <algorithm>
#include <initializer_list>

#include <fmt/format.h>

#include "ripstop/errors.h"

namespace ripstop::federated {
namespace {

template <class Enum>
Enum named(const json::value& name, std::initializer_list<std::string_view> names) {
  const std::string text = string_of(name);
  const auto* found = std::ranges::find(names, text);
  if (found == names.end()) throw FormatError(fmt::format("no aggregation is called {}", text));
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

Method Method::from(const json::value& description) {
  Method method;
  method.centre = named<Centre>(member(description, "centre"), {"weighted mean", "mean", "median"});
  method.controlled_nodes = count_of(member(description, "controlled_nodes"));
  for (const json::value& name : array_of(member(description, "parameters"))) {
    method.parameters.insert(string_of(name));
  }
  if (const json::value& step = member(description, "step"); !step.is_null()) {
    method.step = {
        named<ServerStep::Rule>(member(step, "rule"), {"plain", "momentum", "adam", "yogi"}),
        number_of(member(step, "rate")),
        number_of(member(step, "decay")),
        number_of(member(step, "beta1")),
        number_of(member(step, "beta2")),
        number_of(member(step, "epsilon")),
        count_of(member(step, "number"))};
  }
  return method;
}

}  // namespace ripstop::federated
